#include "group/world.h"

#include <system_error>

#include "group/communicator.h"
#include "group/descriptor_advice.h"

namespace ring {
namespace {

// Closed groups that a rank's report still lists.
constexpr std::size_t kRememberedGroups = 32;

// For a thread with the GIL to show a long wait, as sys.stderr suits progress bars and notebooks.
constexpr Seconds kToBeTaken(1);

// Under another backend's default group, a world may lack some ranks. Their routes lead nowhere.
std::vector<Route> by_rank(const std::vector<Route>& routes) {
  std::vector<Route> all;
  for (const Route& route : routes) {
    const auto rank = static_cast<std::size_t>(route.member.rank);
    all.resize(std::max(all.size(), rank + 1));
    all[rank] = route;
  }
  return all;
}

}  // namespace

World::~World() {
  Lock lock(mutex_);
  close(lock);
}

void World::open(Monitor::Config config, const Token& token, std::string secret) {
  const Lock lock(mutex_);
  ranks_ = config.routes.size();
  for (const Route& route : config.routes) cables_ = std::max(cables_, route.paths.size());
  config.routes = by_rank(config.routes);
  const Credentials self{config.rank, static_cast<int>(config.routes.size()), token,
                         std::move(secret)};
  wakeup_ = std::make_shared<Wakeup>();
  connector_ = std::make_unique<Connector>(self, wakeup_);
  monitor_ = std::make_unique<Monitor>(config, *connector_, wakeup_, notices_);
  thread_ = std::thread([this] { run(); });
}

void World::listen(Listener listener, std::uint64_t group) {
  const Lock lock(mutex_);
  if (connector_) connector_->listen(std::move(listener), group);
}

void World::close(Lock& lock) {
  if (!monitor_) return;
  monitor_->leave();
  review();
  monitor_->see_farewell_through();
  monitor_.reset();
  wakeup_->notify();
  lock.unlock();
  thread_.join();
  lock.lock();
  connector_.reset();
  wakeup_.reset();
}

void World::check(bool heeded) {
  if (inherited()) return;
  const Lock lock(mutex_);
  if (fault_ && !heeded) throw *fault_;
  throw_fault();
}

void World::throw_fault() {
  if (!fault_) return;
  watchdog_.stand_down();
  throw *fault_;
}

void World::arm_watchdog(const Watchdog::Config& config) {
  const Lock lock(mutex_);
  watchdog_.arm(config);
}

bool World::is_open() const {
  if (inherited()) return false;
  const Lock lock(mutex_);
  return static_cast<bool>(monitor_);
}

void World::expect_alive(const std::vector<int>& members) {
  if (inherited()) return;
  const Lock lock(mutex_);
  if (monitor_) monitor_->expect_alive(members);
  review();
  throw_fault();
}

void World::note_exception(const std::string& text, bool announced) {
  if (inherited()) return;
  const Lock lock(mutex_);
  if (monitor_) monitor_->note_exception(text, announced);
  review();
}

void World::join(Communicator& group) {
  const Lock lock(mutex_);
  throw_fault();
  groups_.push_back(&group);
  group_count_.store(groups_.size());
}

void World::leave(Communicator& group, bool aborted) {
  Lock lock(mutex_);
  if (std::erase(groups_, &group) == 0) return;
  group_count_.store(groups_.size());
  if (group.ranks_ > 1) {
    GroupReport& report = closed_groups_.emplace_back(group.status({}, {}).report);
    report.closed = true;
    report.aborted = aborted || group.aborted_by_peer_;
    report.members.clear();
    if (closed_groups_.size() > kRememberedGroups) closed_groups_.pop_front();
  }
  groups_.empty() ? close(lock) : review();
}

void World::report(const Fault& fault) {
  const Lock lock(mutex_);
  take_up(fault);
  review();
}

std::string World::explain(const std::exception& error) const {
  const auto* const failure = dynamic_cast<const std::system_error*>(&error);
  if (!failure || failure->code() != std::errc::too_many_files_open) return error.what();
  return error.what() + (".\n" + descriptor_advice(ranks_, group_count_.load() + 1, cables_));
}

void World::take_up(const Fault& fault) {
  if (fault.kind != Fault::Kind::Local && monitor_) return monitor_->note_symptom(fault);
  if (monitor_) monitor_->set_verdict({Fault::Kind::PeerLost, fault.ranks, fault.what()});
  fail(fault);
}

void World::review() {
  if (!monitor_) return;
  // A peer that seems lost or late may only have been kept out.
  if (const auto shortage = monitor_->in_inquiry() ? connector_->shortage() : std::nullopt) {
    take_up(monitor_->own_failure(explain(*shortage)));
  }
  std::vector<Monitor::Status> groups;
  for (const GroupReport& closed : closed_groups_) groups.push_back({closed});
  for (Communicator* group : groups_) {
    if (group->ranks_ == 1) continue;
    groups.push_back(group->status(monitor_->last_departure() + kTick, monitor_->last_bytes_due()));
  }
  monitor_->review(std::move(groups));
  if (monitor_->verdict()) return fail(*monitor_->verdict());
  for (const auto& [id, fault] : monitor_->aborted_groups()) {
    const auto group = std::ranges::find(groups_, id, &Communicator::id_);
    if (group == groups_.end()) continue;
    (*group)->aborted_by_peer_ = true;
    (*group)->stop(fault);
  }
}

void World::fail(const Fault& fault) {
  if (fault_) return;
  fault_ = fault;
  failed_.store(true);
  for (Communicator* group : groups_) group->stop(fault);
}

// A rank is stuck once it has made no call for `timeout`, in a job that has failed. One that has
// announced an exception is at work on that.
void World::watch_own_rank(Seconds elapsed) {
  if (watchdog_.heard() || monitor_->is_failing()) return;
  Seconds idle = Seconds::max(), shortest = Seconds::max(), longest{};
  for (const Communicator* group : groups_) {
    if (group->ranks_ == 1) continue;
    idle = std::min<Seconds>(idle, Clock::now() - group->moved_at_.load());
    shortest = std::min(shortest, Seconds(group->timeout_.load()));
    longest = std::max(longest, Seconds(group->timeout_.load()));
  }
  const bool timed_out = fault_ && fault_->kind == Fault::Kind::Timeout;
  if (longest == Seconds() || idle < (timed_out ? shortest : longest)) return;
  if (fault_) return watchdog_.tend(*fault_, monitor_->self(), idle, elapsed);
  monitor_->expect_nobody_gave_up();
}

// It goes on after a verdict, for the ranks that have yet to hear it.
void World::run() {
  std::vector<pollfd> descriptors;
  auto ticked_at = Clock::now();
  for (Lock lock(mutex_); monitor_; lock.lock()) {
    const auto now = Clock::now();
    const bool tick = now - ticked_at >= kTick;
    const Seconds elapsed = tick ? chargeable(now - std::exchange(ticked_at, now)) : Seconds();
    descriptors = {{wakeup_->fd(), POLLIN, 0}};
    try {
      connector_->advance(descriptors);
      for (Communicator* group : groups_) {
        if (const auto fault = tick ? group->tend_if_idle() : std::nullopt) take_up(*fault);
      }
      if (monitor_->listen(elapsed) || monitor_->verdict()) review();
      monitor_->watch(descriptors);
      if (tick) say(notices_.take_long_wait(kToBeTaken));
    } catch (const std::exception& error) {
      take_up(monitor_->own_failure(explain(error)));
      descriptors.resize(1);  // or the cause would wake this thread at once
    }
    if (tick) watch_own_rank(elapsed);
    lock.unlock();
    const auto left =
        std::chrono::ceil<std::chrono::milliseconds>(ticked_at + kTick - Clock::now());
    poll(descriptors.data(), static_cast<nfds_t>(descriptors.size()),
         std::max(0, static_cast<int>(left.count())));
    if (descriptors[0].revents != 0) wakeup_->clear();
  }
}

}  // namespace ring
