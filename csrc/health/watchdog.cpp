#include "health/watchdog.h"

#include <dirent.h>
#include <limits.h>
#include <signal.h>
#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>

namespace ring {
namespace {

// Until it speaks. A rank that nobody has waited for may be about to look at its call.
constexpr Seconds kIfAwaited(0.2), kIfNotAwaited(5);
// From then on: the rank may be only late, or in a long call to native code.
constexpr Seconds kToInterrupt(3), kToEnd(13);

// Linux only. A child that runs another program may be a rank, which has a checkpoint to save.
void kill_forked_children() {
  constexpr unsigned kForkedWithoutExec = 0x40;  // PF_FORKNOEXEC
  DIR* const processes = opendir("/proc");
  if (!processes) return;
  while (const dirent* const entry = readdir(processes)) {
    const int pid = std::atoi(entry->d_name);
    std::string status;
    if (pid > 0) std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/stat"), status);
    const std::size_t after_name = status.rfind(')');
    int parent = 0;
    unsigned flags = 0;
    if (after_name == std::string::npos) continue;
    std::sscanf(&status[after_name], ") %*c %d %*d %*d %*d %*d %u", &parent, &flags);
    if (parent == getpid() && (flags & kForkedWithoutExec) != 0) kill(pid, SIGKILL);
  }
  closedir(processes);
}

}  // namespace

void Watchdog::tend(const Fault& fault, const Member& self, Seconds idle, Seconds elapsed) {
  if (!config_) return;
  const bool awaited =
      fault.kind == Fault::Kind::Timeout && std::ranges::count(fault.ranks, self.rank) != 0;
  const Seconds before = unheard_;
  unheard_ += elapsed;
  const auto reaches = [&](Seconds stage) {
    const Seconds moment = stage + (awaited ? kIfAwaited : kIfNotAwaited);
    return before < moment && moment <= unheard_;
  };
  const auto signal = [&] {
    if (config_->signal != 0) pthread_kill(config_->thread, config_->signal);
  };

  if (reaches({})) {
    say("\n" + self.label() + " is stuck: it has made no call for " +
        in_seconds(std::round(idle.count())) + ", and the job has failed.\n" + fault.type_name() +
        ": " + fault.what() + "\n");
    signal();
  }
  if (!config_->may_end) return;
  if (reaches(kToInterrupt)) {
    interrupts_.store(true);
    signal();
  }
  if (reaches(kToEnd)) end_process(self.label() + " cannot be interrupted");
}

void say(std::string_view text) {
  for (pollfd room{STDERR_FILENO, POLLOUT, 0}; !text.empty() && poll(&room, 1, 0) > 0;) {
    const ssize_t bytes = write(room.fd, text.data(), std::min<std::size_t>(text.size(), PIPE_BUF));
    if (bytes <= 0) return;
    text.remove_prefix(static_cast<std::size_t>(bytes));
  }
}

void end_process(const std::string& why) {
  say(why + ", so its process is ended.\n");
  kill_forked_children();
  _exit(1);
}

}  // namespace ring
