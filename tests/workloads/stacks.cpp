// Prints its process ID, and stays in `innermost`, asleep on a condition or spinning.
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <iostream>
#include <string>

namespace solver {
std::atomic<long> calls;

[[gnu::noipa]] void innermost(bool spins) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::cout << getpid() << std::endl;
    while (spins) calls++;
    std::condition_variable().wait(lock, [] { return calls < 0; });
}

[[gnu::noipa]] void middle(const std::string &mode) { innermost(mode == "spin"), calls++; }
}

int main(int count, char **words) { solver::middle(words[count - 1]); }
