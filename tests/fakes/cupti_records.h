/* The newest version of each activity record in the installed headers. */
#include <cupti.h>

#if CUPTI_API_VERSION >= 130500
typedef CUpti_ActivityKernel13 Kernel;
typedef CUpti_ActivityMemcpy7 Copy;
typedef CUpti_ActivityMemcpyPtoP5 PeerCopy;
typedef CUpti_ActivityMemset5 Fill;
typedef CUpti_ActivityUnifiedMemoryCounter3 Migration;
#elif CUPTI_API_VERSION >= 26
typedef CUpti_ActivityKernel9 Kernel;
typedef CUpti_ActivityMemcpy6 Copy;
typedef CUpti_ActivityMemcpyPtoP4 PeerCopy;
typedef CUpti_ActivityMemset4 Fill;
typedef CUpti_ActivityUnifiedMemoryCounter3 Migration;
#else
typedef CUpti_ActivityKernel8 Kernel;
typedef CUpti_ActivityMemcpy5 Copy;
typedef CUpti_ActivityMemcpyPtoP4 PeerCopy;
typedef CUpti_ActivityMemset4 Fill;
typedef CUpti_ActivityUnifiedMemoryCounter2 Migration;
#endif
