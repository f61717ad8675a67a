// What the functions of the C interface share. Those that return a bool return false when memory runs out,
// or when the transport to the other ranks has failed.
#pragma once
#include <functional>

#include "ops.h"

#define SF_API extern "C" __attribute__((visibility("default")))

namespace splitfire {

struct Engine : Context {
    using Context::Context;
    std::vector<std::vector<std::function<void()>>> programs;
    bool recording = false;
};

template <class Action>
bool attempt(const Action& action) {
    try {
        action();
        return true;
    } catch (const std::bad_alloc&) {
        return false;
    } catch (const PeerLost&) {
        return false;
    }
}

// Runs an operation now, or adds it to the program that is being recorded.
template <class Operation>
bool submit(Engine* engine, const Operation& operation) {
    return attempt([&] {
        if (engine->recording) engine->programs.back().push_back(operation);
        else operation();
    });
}

}  // namespace splitfire
