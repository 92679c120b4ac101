/* A fake libroctracer, whose answers show that a call arrived with its arguments. */
int roctracer_open_pool(const int *properties) { return *properties; }
int roctracer_open_pool_expl(const int *properties, const int *pool) { return *properties + *pool; }
