#include "communicator.h"

#include <sched.h>

#include <algorithm>

namespace ring {
namespace {

using namespace std::chrono_literals;

// An idle driver polls for this long, then yields its core between polls, then sleeps.
constexpr auto kSpin = 2us;
constexpr auto kYield = 200us;

Clock::duration from_seconds(double seconds) {
  constexpr double kCentury = 3.2e9;  // leaves the clock's arithmetic room
  return std::chrono::duration_cast<Clock::duration>(
      std::chrono::duration<double>(std::min(seconds, kCentury)));
}

bool same_watch(const pollfd& a, const pollfd& b) { return a.fd == b.fd && a.events == b.events; }

}  // namespace

Communicator::Communicator(std::shared_ptr<World> world, const GroupConfig& config,
                           Listeners listeners)
    : world_(std::move(world)),
      caller_{config.routes.at(static_cast<std::size_t>(config.layout.rank)).member, config.name},
      rank_(config.layout.rank),
      ranks_(static_cast<int>(config.routes.size())),
      timeout_(config.timeout),
      switchboard_(std::make_unique<Switchboard>(std::move(listeners), config.routes, rank_,
                                                 config.token, config.layout.geometry)),
      engine_(std::make_unique<Engine>(caller_, config.layout, *switchboard_)) {
  if (ranks_ > 1) alarm_.emplace();
  world_->join(*this);
}

Communicator::~Communicator() {
  close();
  world_->leave(*this);
}

Fault Communicator::local_fault(const std::string& what) const {
  return {Fault::Kind::Local, {caller_.self.rank}, caller_.self.label() + " " + what};
}

void Communicator::refuse_if_inherited() const {
  if (inherited()) throw local_fault("was forked, and a child cannot use " + caller_.group);
}

std::shared_ptr<Work> Communicator::submit(Request request, bool background) {
  refuse_if_inherited();
  auto work = std::make_shared<Work>();
  work->header_ = check_request(request, rank_, ranks_);
  work->request_ = std::move(request);

  Lock lock(mutex_);
  if (fault_) throw *fault_;
  if (background && ranks_ > 1 && !progress_thread_.joinable()) {
    progress_thread_ = std::thread([this] { progress_loop(); });
  }
  if (!work->header_.is_message()) work->header_.sequence = sequence_++;
  submitted_.push_back(work);
  ++unfinished_;
  news_.store(true);
  if (driven_) {
    if (alarm_) alarm_->ring();
  } else if (ranks_ == 1) {
    drive(lock, nullptr, Clock::time_point::max());  // at most a copy
  } else if (background) {
    lock.unlock();
    wanted_.notify_one();
  }
  return work;
}

bool Communicator::wait(const Work& work, Clock::duration patience) {
  if (!work.done()) {
    refuse_if_inherited();
    const auto until = Clock::now() + patience;
    Lock lock(mutex_);
    if (work.header_.is_message() && work.awaited_at_.load() == Clock::time_point()) {
      work.awaited_at_.store(Clock::now());
      if (alarm_) alarm_->ring();
    }
    if (!changed_.wait_until(lock, until, [&] { return work.done() || !driven_; })) return false;
    if (!work.done()) drive(lock, &work, until);
    if (!work.done()) return false;
  }
  if (work.fault_) throw *work.fault_;
  return true;
}

void Communicator::abandon(const Work& work, const std::string& reason) {
  if (work.done()) return;
  world_->fail(local_fault("left " + describe(work.header_) + " unfinished: " + reason));
  Lock lock(mutex_);
  changed_.wait(lock, [&] { return work.done(); });
}

void Communicator::expect_alive(const std::vector<int>& members) {
  Lock lock(mutex_);
  const Member* gone = driven_ || fault_ ? nullptr : switchboard_->departed_neighbour();
  if (gone && std::ranges::count(members, gone->rank) != 0) {
    const Fault fault(
        Fault::Kind::PeerLost, {gone->rank},
        caller_.self.label() + " lost " + gone->label() +
            " while making a group.\nThat rank has exited or failed; look at its output.");
    lock.unlock();
    world_->fail(fault);
  } else {
    lock.unlock();
  }
  world_->check();
}

void Communicator::close() {
  if (inherited()) return;
  stop(local_fault("has destroyed " + caller_.group));
  Lock lock(mutex_);
  changed_.wait(lock, [&] { return !driven_; });
  std::thread thread = std::move(progress_thread_);
  lock.unlock();
  if (thread.joinable()) thread.join();
}

void Communicator::stop(const Fault& fault) {
  const std::lock_guard lock(mutex_);
  if (fault_) return;
  fault_ = fault;
  news_.store(true);
  if (!driven_) {
    tear_down();
  } else if (alarm_) {
    alarm_->ring();
  }
}

// With the lock, and no driver.
void Communicator::tear_down() {
  submitted_.insert(submitted_.end(), collectives_.begin(), collectives_.end());
  submitted_.insert(submitted_.end(), running_.begin(), running_.end());
  for (const auto& work : submitted_) work->task_.reset();
  engine_.reset();
  switchboard_.reset();
  alarm_.reset();
  for (const auto& work : submitted_) {
    if (work->done()) continue;
    work->fault_ = fault_;
    work->done_.store(true);
  }
  submitted_.clear();
  collectives_.clear();
  running_.clear();
  unfinished_ = 0;
  changed_.notify_all();
  wanted_.notify_all();
}

void Communicator::progress_loop() {
  Lock lock(mutex_);
  while (true) {
    wanted_.wait(lock, [&] { return fault_ || (unfinished_ > 0 && !driven_); });
    if (fault_) return;
    drive(lock, nullptr, Clock::time_point::max());
  }
}

void Communicator::drive(Lock& lock, const Work* awaited, Clock::time_point until) {
  driven_ = true;
  lock.unlock();
  try {
    run(awaited, until);
  } catch (const Fault& fault) {
    world_->fail(fault);
  } catch (const std::exception& error) {
    world_->fail(local_fault("failed in " + caller_.group + ": " + error.what()));
  }
  lock.lock();
  driven_ = false;
  if (fault_) return tear_down();
  changed_.notify_all();
  if (unfinished_ > 0) wanted_.notify_one();
}

void Communicator::run(const Work* awaited, Clock::time_point until) {
  auto busy_at = Clock::now();
  while (awaited == nullptr || !awaited->done()) {
    if (news_.load()) {
      const std::lock_guard lock(mutex_);
      if (fault_) return;
      news_.store(false);
      for (auto& work : submitted_) {
        if (!work->header_.is_message()) collectives_.push_back(work);
        if (work->header_.is_message() || collectives_.size() == 1) running_.push_back(work);
      }
      submitted_.clear();
    }
    if (running_.empty()) return;

    const bool moved = sweep();
    const auto now = Clock::now();
    if (now >= until) return;
    if (moved) {
      busy_at = now;
    } else if (now - busy_at > kYield) {
      if (!sleep(std::min(until, check_deadlines(now)))) return;
    } else if (now - busy_at > kSpin) {
      sched_yield();
    }
  }
}

// Advances every running call once. True if any moved.
bool Communicator::sweep() {
  waits_.clear();
  bool moved = false;
  for (std::size_t index = 0; index < running_.size();) {
    Work& work = *running_[index];
    const bool fresh = !work.task_;
    if (fresh) work.task_ = engine_->start(work.request_, work.header_);
    const Progress progress = work.task_->advance(waits_);
    moved = moved || progress != Progress::Blocked;
    if (progress != Progress::Done) {
      if (fresh || progress == Progress::Moved) work.last_progress_ = Clock::now();
      ++index;
      continue;
    }
    work.task_.reset();
    if (!work.header_.is_message()) {
      collectives_.pop_front();
      if (!collectives_.empty()) running_.push_back(collectives_.front());
    }
    {
      const std::lock_guard lock(mutex_);
      work.done_.store(true);
      --unfinished_;
    }
    changed_.notify_all();
    running_.erase(running_.begin() + static_cast<long>(index));
  }
  return moved;
}

// Throws for a call that has stood still too long. Returns the next deadline.
Clock::time_point Communicator::check_deadlines(Clock::time_point now) {
  auto next = Clock::time_point::max();
  for (const auto& work : running_) {
    const double seconds = work->request_.timeout.value_or(timeout_);
    const auto awaited_at = work->awaited_at_.load();
    if (work->header_.is_message() && awaited_at == Clock::time_point()) continue;
    const auto deadline = std::max(work->last_progress_, awaited_at) + from_seconds(seconds);
    next = std::min(next, deadline);
    if (now < deadline) continue;
    Waits own;
    if (work->task_->advance(own) != Progress::Blocked) {
      work->last_progress_ = now;
      continue;
    }
    std::vector<Member> awaited;
    for (const LinkEnd* link : own) awaited.push_back(link->peer());
    throw caller_.timeout(work->header_, awaited, seconds);
  }
  return next;
}

// Until a link or the alarm stirs. False if a signal arrived.
bool Communicator::sleep(Clock::time_point until) {
  const Waits armed = waits_;
  const auto arm = [&] {
    std::vector<pollfd> descriptors{{alarm_->fd(), POLLIN, 0}};
    for (LinkEnd* link : armed) link->arm(descriptors);
    return descriptors;
  };
  std::vector<pollfd> descriptors = arm();

  // Arming makes peers wake this rank, but not for what they did just before it. Nor does it cover
  // a connection that this sweep picks up, or bytes that it sends: those change the descriptors.
  bool interrupted = false;
  if (!sweep() && waits_ == armed && std::ranges::equal(arm(), descriptors, same_watch)) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(until - Clock::now());
    const auto limit = static_cast<int>(std::clamp<std::int64_t>(left.count(), 0, 60'000));
    interrupted = poll(descriptors.data(), descriptors.size(), limit) < 0;
    if (descriptors[0].revents != 0) alarm_->clear();
  }
  for (LinkEnd* link : armed) link->disarm();
  return !interrupted;
}

}  // namespace ring
