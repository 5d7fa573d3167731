// The script stands between a dialler and a listener, and may alter, cut or split any record.
#include "transport/connect/handshake.h"

#include <cstring>

#include "harness.h"
#include "transport/route.h"

namespace ring::fuzz {
namespace {

template <class Record>
struct Relayed {
  Record said{}, passed_on{};
  bool done = false;

  void relay(Script& script, Remote& from, Remote& to) {
    from.listen();
    if (done || from.heard.size() < sizeof said) return;
    std::memcpy(&said, from.heard.data(), sizeof said);
    from.heard.erase(0, sizeof said);
    passed_on = script.one_in(3) ? script.forge(said) : said;
    to.say(passed_on);
    done = true;
  }

  bool unaltered() const { return std::memcmp(&said, &passed_on, sizeof said) == 0; }
};

}  // namespace

void handshake(Script& script) {
  const bool local = script.one_in(2), retired = script.one_in(8);
  const Credentials listener{1, 3, {1, 2, 3, 4, 5, 6, 7, 8, 9}, script.one_in(2) ? "secret" : ""};
  Credentials dialler{0, 3, listener.token, script.one_in(8) ? "guess" : listener.secret};
  if (script.one_in(8)) dialler.token[script.below(dialler.token.size())] ^= 1;

  Remote to_dialler, to_listener;
  Dialling dialling(dialler, to_dialler.connect(), local, {7, 1, 0}, 0);
  Answering answering(listener, to_listener.connect(), local);
  Relayed<Hello> hello;
  Relayed<Challenge> challenge;
  Relayed<Response> response;
  static const Descriptor memory = make_shared_memory(64);

  using Dialled = Dialling::Outcome;
  using Answered = Answering::Outcome;
  auto dialled = Dialled::Pending;
  auto answered = Answered::Pending;
  bool hung_up = false;
  for (int turn = 0; turn < 8; ++turn) {
    if (dialled == Dialled::Pending) dialled = dialling.advance(nullptr);
    hello.relay(script, to_dialler, to_listener);
    if (hello.done) response.relay(script, to_dialler, to_listener);
    to_listener.send_some(script, script.one_in(2) ? &memory : nullptr);

    if (answered <= Answered::Greeted) answered = answering.advance();
    if (answered == Answered::Greeted) answering.challenge(retired);
    challenge.relay(script, to_listener, to_dialler);
    to_dialler.send_some(script);

    if (!script.one_in(32)) continue;
    (script.one_in(2) ? to_dialler : to_listener).socket = {};
    hung_up = true;
  }

  const bool same_secret = dialler.secret == listener.secret;
  const bool signed_by_both = same_secret && hello.unaltered();
  if (answering.greeted()) {
    const int peer = answering.link().peer;
    require(std::memcmp(&hello.passed_on.token, &listener.token, sizeof(HalfToken)) == 0,
            "only a holder of the token is answered");
    require((peer == 0 || peer == 2) && answering.cable() < kMostCables, "a Hello is in bounds");
  } else {
    require(!challenge.done, "a stranger is told nothing");
  }
  if (answered == Answered::Admitted) {
    require(listener.secret.empty() || signed_by_both, "only a holder of the secret is admitted");
    require(local || !answering.memory, "a descriptor comes only by a local socket");
    reached(listener.secret.empty() ? "admitted by token" : "admitted by secret");
  }
  if (dialled == Dialled::Connected) {
    require(dialler.secret.empty() || signed_by_both, "a listener proves the secret too");
  }
  if (signed_by_both && challenge.unaltered() && response.unaltered() && !hung_up &&
      dialler.token == listener.token) {
    require(answered != Answered::Refused && dialled != Dialled::Failed &&
                dialled != Dialled::OtherSecret,
            "ranks of one job accept each other");
  }
  if (answered == Answered::Refused) reached(answering.greeted() ? "bad proof" : "bad hello");
  if (dialled == Dialled::OtherSecret) reached("other secret");
  if (dialled == Dialled::Retired) reached("retired");
}

}  // namespace ring::fuzz
