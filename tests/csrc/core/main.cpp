// core_tests [topic or case name]... runs those cases, or all of them.
#include <unistd.h>

#include <cstdio>
#include <exception>
#include <string_view>
#include <vector>

#include "check.h"

namespace ring::test {
namespace {

// Ends a case that hangs, on however slow a machine.
constexpr unsigned kCaseSeconds = 300;

struct Case {
  std::string topic;
  const char* name;
  void (*body)();
};

struct Failure {
  std::string text;
};

std::vector<Case>& cases() {
  static std::vector<Case> all;
  return all;
}

std::string current_scenario;

bool passes(const Case& test) {
  std::printf("%s: %s\n", test.topic.c_str(), test.name);
  std::fflush(stdout);
  current_scenario.clear();
  alarm(kCaseSeconds);
  std::string problem;
  try {
    test.body();
    return true;
  } catch (const Failure& failure) {
    problem = failure.text;
  } catch (const std::exception& error) {
    problem = error.what();
  }
  std::printf("  FAILED %s\n  with %s\n", problem.c_str(), current_scenario.c_str());
  return false;
}

}  // namespace

bool add_case(const char* name, void (*body)(), Place place) {
  std::string_view file = place.file_name();
  file.remove_prefix(file.rfind('/') + 1);
  cases().push_back({std::string(file.substr(0, file.rfind('_'))), name, body});
  return true;
}

void scenario(std::string text) { current_scenario = std::move(text); }

void fail(const std::string& what, Place place) {
  throw Failure{place.file_name() + (":" + std::to_string(place.line())) + ": " + what};
}

void fail(const char* what, Place place) { fail(std::string(what), place); }

}  // namespace ring::test

int main(int argc, char** argv) {
  int ran = 0, failed = 0;
  for (const auto& test : ring::test::cases()) {
    bool chosen = argc == 1;
    for (int index = 1; index < argc; ++index) {
      chosen = chosen || test.topic == argv[index] || std::string_view(test.name) == argv[index];
    }
    if (!chosen) continue;
    ++ran;
    if (!ring::test::passes(test)) ++failed;
  }
  std::printf("%d cases, %d failed\n", ran, failed);
  return ran > 0 && failed == 0 ? 0 : 1;
}
