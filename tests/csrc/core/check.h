// A minimal test harness, so that building the tests downloads nothing.
#pragma once

#include <source_location>
#include <string>

namespace ring::test {

using Place = std::source_location;

// A case's topic is the name of its file, less "_test.cpp". The files compile as one, so each has
// a namespace of that name.
bool add_case(const char* name, void (*body)(), Place place = Place::current());

// Names the inputs that a loop has reached, for the report of a failure. Main thread only.
void scenario(std::string text);

// Throws something that the core does not catch.
[[noreturn]] void fail(const std::string& what, Place place = Place::current());
[[noreturn]] void fail(const char* what, Place place = Place::current());

template <class Error, class Action>
Error thrown(Action action, Place place = Place::current()) {
  try {
    action();
  } catch (const Error& error) {
    return error;
  }
  fail("nothing was thrown", place);
}

inline std::string field(const char* name, auto number) {
  return std::string(" ") + name + "=" + std::to_string(number);
}

}  // namespace ring::test

#define CHECK(...) ((__VA_ARGS__) ? void() : ::ring::test::fail(#__VA_ARGS__))

#define RING_JOIN(a, b) a##b
#define RING_CASE(name, line)                                                                \
  void RING_JOIN(case_, line)();                                                             \
  const bool RING_JOIN(added_, line) = ::ring::test::add_case(name, RING_JOIN(case_, line)); \
  void RING_JOIN(case_, line)()
#define TEST(name) RING_CASE(name, __LINE__)
