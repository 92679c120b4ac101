kernel void spin(global float *sink, uint rounds) {
    float x = get_global_id(0);
    for (uint round = 0; round < rounds; round++) x = x * 0.5f + 0.75f;
    /* This never happens, but the compiler cannot know. */
    if (x < 0) *sink = x;
}

kernel void sweep(global uint4 *block, ulong start, ulong count) {
    if (get_global_id(0) < count) block[start + get_global_id(0)] += 1;
}
