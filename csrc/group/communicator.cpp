#include "group/communicator.h"

#include <sched.h>

#include <algorithm>

namespace ring {
namespace {

using namespace std::chrono_literals;

// An idle driver polls for this long, then yields its core between polls, then sleeps.
constexpr auto kSpin = 2us;
constexpr auto kYield = 200us;

// A call that has moved since then may be waiting for bytes that are on their way.
constexpr auto kLongBlocked = 3s;

// Queued collectives that may send before their turn. Each holds every rank's data.
constexpr std::size_t kMostAhead = 7;

Clock::duration from_seconds(double seconds) {
  constexpr double kCentury = 3.2e9;  // leaves the clock's arithmetic room
  return std::chrono::duration_cast<Clock::duration>(
      std::chrono::duration<double>(std::min(seconds, kCentury)));
}

bool same_watch(const pollfd& a, const pollfd& b) { return a.fd == b.fd && a.events == b.events; }

std::vector<int> ranks_of(const std::vector<Route>& routes) {
  std::vector<int> ranks;
  for (const Route& route : routes) ranks.push_back(route.member.rank);
  return ranks;
}

}  // namespace

Communicator::Communicator(std::shared_ptr<World> world, const GroupConfig& config)
    : world_(std::move(world)),
      caller_{config.routes.at(static_cast<std::size_t>(config.layout.rank)).member, config.name},
      id_(config.id),
      rank_(config.layout.rank),
      ranks_(static_cast<int>(config.routes.size())),
      first_member_(config.routes.front().member.rank),
      timeout_(config.timeout),
      calls_(config.id, config.name, ranks_of(config.routes)) {
  Connector* const connector = ranks_ > 1 ? world_->connector_.get() : nullptr;
  if (ranks_ > 1 && !connector) throw local_fault("has destroyed the default group");
  if (connector) wakeup_ = std::make_shared<Wakeup>();
  const TcpPolicy policy{.self = caller_.self,
                         .peer_timeout = config.peer_timeout,
                         .warn = [this](const Member& peer, const std::string& text) {
                           world_->notices().add_about_link(peer, text);
                         }};
  links_ = std::make_unique<GroupLinks>(
      connector, wakeup_,
      GroupLinks::Config{config.id, config.routes, config.layout.geometry, policy});
  engine_ = std::make_unique<Engine>(caller_, config.layout, *links_);
  world_->join(*this);
}

Fault Communicator::local_fault(const std::string& what) const {
  return {Fault::Kind::Local, {caller_.self.rank}, caller_.self.label() + " " + what};
}

std::optional<Fault> Communicator::fault_of(const std::function<void()>& action) const {
  try {
    action();
    return std::nullopt;
  } catch (const Fault& fault) {
    return fault;
  } catch (const std::exception& error) {
    return local_fault("failed in " + caller_.group + ": " + world_->explain(error));
  }
}

// A group's own end is no news of the world's fault.
void Communicator::raise(const Fault& fault) {
  if (world_->failed_.load()) world_->watchdog_.stand_down();
  throw fault;
}

void Communicator::refuse_if_inherited() const {
  if (inherited()) throw local_fault("was forked, and a child cannot use " + caller_.group);
}

std::shared_ptr<Work> Communicator::submit(Request request, bool background, Source source) {
  refuse_if_inherited();
  auto work = std::make_shared<Work>();
  work->header_ = check_request(request, rank_, ranks_);
  work->request_ = std::move(request);
  work->made_at_ = source;

  Lock lock(mutex_);
  if (fault_) raise(*fault_);
  if (background && ranks_ > 1 && !progress_thread_.joinable()) {
    progress_thread_ = std::thread([this] { progress_loop(); });
  }
  moved_at_.store(work->timed_from_ = Clock::now(), std::memory_order_relaxed);
  calls_.enter(work);
  submitted_.push_back(work);
  news_.store(true);
  if (!free_to_drive()) {
    if (wakeup_) wakeup_->notify();
  } else if (ranks_ == 1) {
    drive(lock, nullptr, Clock::time_point::max());  // at most a copy
  } else if (background) {
    lock.unlock();
    wanted_.notify_one();
  }
  return work;
}

bool Communicator::wait(const Work& work, Clock::duration patience, Waiter waiter) {
  if (!work.done()) {
    refuse_if_inherited();
    const auto now = Clock::now(), until = now + patience;
    Lock lock(mutex_);
    if (waiter != Waiter::Passing) {
      work.waiter_ = this_thread_number();
      work.alone_ = waiter == Waiter::Alone;
    }
    if (work.header_.is_message() && work.awaited_at_ == Clock::time_point()) {
      moved_at_.store(work.awaited_at_ = now, std::memory_order_relaxed);
      if (wakeup_) wakeup_->notify();
    }
    do {
      const auto may_act = [&] { return work.done() || free_to_drive(); };
      if (!changed_.wait_until(lock, until, may_act)) return false;
      if (!work.done()) drive(lock, &work, until);
    } while (halted_ && !work.done());
    if (!work.done()) return false;
  }
  if (work.fault_) raise(*work.fault_);
  return true;
}

void Communicator::limit(Work& work, double timeout) {
  refuse_if_inherited();
  const std::lock_guard lock(mutex_);
  if (work.request_.timeout && *work.request_.timeout <= timeout) return;
  work.request_.timeout = timeout;
  work.timed_from_ = Clock::now();
}

Recorder::Event Communicator::event_of(const Work& work, Recorder::Kind kind,
                                       Clock::time_point begin, Clock::time_point end) const {
  const Call& call = work.header_;
  return {.kind = kind,
          .what = static_cast<std::int64_t>(call.operation),
          .group = static_cast<std::int64_t>(id_),
          .number = static_cast<std::int64_t>(call.sequence),
          .begin = Recorder::nanoseconds(begin),
          .end = Recorder::nanoseconds(end),
          .bytes = static_cast<std::int64_t>(call.count * size_of(call.dtype))};
}

void Communicator::record_wait(const Work& work, Clock::time_point begin) {
  const auto kind = work.request_.gradient ? Recorder::kBucketWait : Recorder::kWait;
  world_->recorder().add(event_of(work, kind, begin, Clock::now()));
}

void Communicator::record_call(const Work& work) {
  if (work.started_ == Clock::time_point()) return;
  const auto kind = work.request_.gradient ? Recorder::kBucket : Recorder::kCall;
  Recorder::Event event = event_of(work, kind, work.started_, work.last_progress_);
  event.sent = static_cast<std::int64_t>(work.wire_bytes_);
  world_->recorder().add(event);
}

void Communicator::abandon(const Work& work, const std::string& reason) {
  if (work.done()) return;
  world_->watchdog_.stand_down();
  world_->report(local_fault("left " + describe(work.header_) + " unfinished: " + reason));
  Lock lock(mutex_);
  changed_.wait(lock, [&] { return work.done(); });
}

void Communicator::close(bool aborted) {
  if (inherited()) return;
  linger();
  stop(local_fault("has destroyed " + caller_.group));
  Lock lock(mutex_);
  changed_.wait(lock, [&] { return !driven_; });
  std::thread thread = std::move(progress_thread_);
  lock.unlock();
  if (thread.joinable()) thread.join();
  world_->leave(*this, aborted);
}

// A finished call's last pieces may yet have to be sent again. A link that is stuck throws.
void Communicator::linger() {
  Lock lock(mutex_);
  while (!fault_ && !halted_ && calls_.idle()) {
    if (!driven_ && (links_->delivered() || fault_of([&] { tend(Clock::now()); }))) return;
    changed_.wait_for(lock, 1ms);
  }
}

Monitor::Status Communicator::status(Clock::time_point since, Clock::time_point last_bytes_due) {
  const std::lock_guard lock(mutex_);
  const auto moved_at = moved_at_.load(std::memory_order_relaxed);
  using enum CallTracker::Awaited;
  const auto from = std::max(since, moved_at);
  const bool long_blocked =
      halted_ || blocked_at_ > std::max(moved_at + kLongBlocked, last_bytes_due);
  return {calls_.report(long_blocked         ? All
                        : blocked_at_ > from ? OffTheWire
                                             : None),
          calls_.expects_progress() ? Clock::now() - moved_at : Clock::duration()};
}

std::optional<Fault> Communicator::tend_if_idle() {
  const std::lock_guard lock(mutex_);
  const auto now = Clock::now();
  if (driven_ || fault_ || now - tended_at_ < kTick / 2) return std::nullopt;
  return fault_of([&] { tend(now); });
}

void Communicator::tend(Clock::time_point now) {
  links_->tend(chargeable(now - std::exchange(tended_at_, now)));
}

void Communicator::stop(const Fault& fault) {
  const std::lock_guard lock(mutex_);
  if (fault_) return;
  fault_ = fault;
  news_.store(true);
  if (!driven_) {
    tear_down();
  } else if (wakeup_) {
    wakeup_->notify();
  }
}

// With the lock, and no driver.
void Communicator::tear_down() {
  for (const auto& work : running_) work->task_.reset();
  for (const auto& work : collectives_) work->task_.reset();
  engine_.reset();
  links_.reset();
  wakeup_.reset();
  calls_.fail_all(*fault_);
  submitted_.clear();
  collectives_.clear();
  running_.clear();
  changed_.notify_all();
  wanted_.notify_all();
}

void Communicator::progress_loop() {
  Lock lock(mutex_);
  while (true) {
    wanted_.wait(lock, [&] { return fault_ || (!calls_.idle() && free_to_drive()); });
    if (fault_) return;
    drive(lock, nullptr, Clock::time_point::max());
  }
}

void Communicator::drive(Lock& lock, const Work* awaited, Clock::time_point until) {
  driven_ = true;
  lock.unlock();
  if (const auto fault = fault_of([&] { run(awaited, until); })) {
    lock.lock();
    halted_ = true;
    lock.unlock();
    world_->report(*fault);
  }
  lock.lock();
  driven_ = false;
  if (fault_) return tear_down();
  changed_.notify_all();
  if (!calls_.idle()) wanted_.notify_one();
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
    if (now - tended_at_ >= kTick) {
      tend(now);
    } else if (moved) {
      busy_at = now;
    } else if (now - busy_at > kYield) {
      if (!sleep(now, std::min(until, tended_at_ + kTick))) return;
    } else if (now - busy_at > kSpin) {
      sched_yield();
    }
  }
}

// Small collectives in a row then share one delay of the network, as a step's gradients, buffers
// and records do.
void Communicator::send_ahead() {
  const auto first = collectives_.begin();
  const auto end = first + static_cast<long>(std::min(collectives_.size(), 1 + kMostAhead));
  for (auto at = first; at != end; ++at) {
    Work& work = **at;
    if (!work.task_) {
      const auto feeds = [&](const auto& other) {
        return depends_on(work.request_, other->request_);
      };
      if (at == first || !engine_->takes_shortcuts(work.request_, work.header_) ||
          work.must_wait_ || (work.must_wait_ = std::any_of(first, at, feeds))) {
        return;
      }
      work.task_ = engine_->start(work.request_, work.header_);
    }
    const std::uint64_t sent_before = links_->wire_bytes();
    const bool sent_all = work.task_->send_ahead();
    work.wire_bytes_ += links_->wire_bytes() - sent_before;
    if (!sent_all) return;
  }
}

// Advances every running call once. True if any moved.
bool Communicator::sweep() {
  waits_.clear();
  if (collectives_.size() > 1 && engine_->has_shortcuts()) send_ahead();
  const bool ready = links_->has_common_memory();
  const bool recording = world_->recorder().on() && ranks_ > 1;
  bool moved = false;
  for (std::size_t index = 0; index < running_.size();) {
    Work& work = *running_[index];
    const bool fresh = work.last_progress_ == Clock::time_point();
    if (recording && fresh) work.started_ = Clock::now();
    const std::uint64_t sent_before = recording ? links_->wire_bytes() : 0;
    if (ready && !work.task_) work.task_ = engine_->start(work.request_, work.header_);
    const std::size_t waits_before = waits_.size();
    const Progress progress = ready ? work.task_->advance(waits_) : Progress::Blocked;
    if (recording) work.wire_bytes_ += links_->wire_bytes() - sent_before;
    if (progress != Progress::Blocked) waits_.resize(waits_before);
    work.waits_end_ = waits_.size();
    moved = moved || progress != Progress::Blocked;
    if (fresh || progress != Progress::Blocked) {
      moved_at_.store(work.last_progress_ = Clock::now(), std::memory_order_relaxed);
    }
    if (progress != Progress::Done) {
      ++index;
      continue;
    }
    work.task_.reset();
    if (recording) record_call(work);
    if (!work.header_.is_message()) {
      collectives_.pop_front();
      if (!collectives_.empty()) running_.push_back(collectives_.front());
    }
    {
      const std::lock_guard lock(mutex_);
      calls_.finish(work);
    }
    changed_.notify_all();
    running_.erase(running_.begin() + static_cast<long>(index));
  }
  return moved;
}

// After a sweep that began at `now` or later and moved nothing. Throws for a call that has stood
// still too long, and returns the next deadline.
Clock::time_point Communicator::note_waits(Clock::time_point now) {
  const std::lock_guard lock(mutex_);
  blocked_at_ = now;
  auto next = Clock::time_point::max();
  std::size_t wait = 0;
  for (const auto& work : running_) {
    work->awaited_.assign(work->task_ ? 0 : 1, first_member_);  // it owes the common memory
    work->awaited_on_wire_.clear();
    for (; wait < work->waits_end_; ++wait) {
      work->awaited_.push_back(waits_[wait]->peer().rank);
      if (waits_[wait]->on_wire()) work->awaited_on_wire_.push_back(work->awaited_.back());
    }

    if (work->header_.is_message() && work->awaited_at_ == Clock::time_point()) continue;
    next = std::min(next, deadline_of(*work, *work, now));
  }
  for (const auto& work : collectives_) {
    if (work->request_.timeout)
      next = std::min(next, deadline_of(*work, *collectives_.front(), now));
  }
  return next;
}

// `running` is the call itself, or the collective behind which it is queued.
Clock::time_point Communicator::deadline_of(Work& work, const Work& running,
                                            Clock::time_point now) const {
  const double seconds = work.request_.timeout.value_or(timeout_.load());
  const auto deadline = std::max({running.last_progress_, work.timed_from_, work.awaited_at_}) +
                        from_seconds(seconds);
  if (now < deadline) return deadline;
  work.overdue_ = seconds;
  throw Fault(Fault::Kind::Timeout, running.awaited_,
              caller_.self.label() + " timed out: it waited " + in_seconds(seconds) + " in " +
                  describe(work.header_));
}

// Until a link or the wakeup stirs. False if a signal arrived.
bool Communicator::sleep(Clock::time_point now, Clock::time_point until) {
  const Waits armed = waits_;
  const auto arm = [&] {
    std::vector<pollfd> descriptors{{wakeup_->fd(), POLLIN, 0}};
    for (LinkEnd* link : armed) link->arm(descriptors);
    return descriptors;
  };
  std::vector<pollfd> descriptors = arm();

  // Arming makes peers wake this rank, but not for what they did just before it. Nor does it cover
  // a connection that this sweep picks up, or bytes that it sends: those change the descriptors.
  bool interrupted = false;
  if (!sweep() && waits_ == armed && std::ranges::equal(arm(), descriptors, same_watch)) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(
        std::min(until, note_waits(now)) - Clock::now());
    const auto limit = static_cast<int>(std::max<std::int64_t>(left.count(), 0));
    interrupted = poll(descriptors.data(), static_cast<nfds_t>(descriptors.size()), limit) < 0;
    if (descriptors[0].revents != 0) wakeup_->clear();
  }
  for (LinkEnd* link : armed) link->disarm();
  return !interrupted;
}

}  // namespace ring
