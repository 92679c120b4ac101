/* A profiler that is linked against CUPTI and loaded privately, as PyTorch's is. */
#include <cupti.h>

int start_profiler(void) {
    CUpti_SubscriberHandle subscriber;
    CUptiResult result = cuptiSubscribe(&subscriber, NULL, NULL);
    return result;
}
