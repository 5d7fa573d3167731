#include "transport/connect/handshake.h"

#include <algorithm>

#include "transport/route.h"
#include "transport/sealed.h"

namespace ring {
namespace {

// Part of what is signed, so that a listener's proof cannot be sent back as a dialler's.
enum Role : std::uint32_t { kDialler, kListener, kListenerOfRetiredGroup };

HalfToken half_of(const Token& token, Role role) {
  HalfToken half;
  std::copy_n(token.data() + (role == kDialler ? 0 : half.size()), half.size(), half.begin());
  return half;
}

Digest proof_of(const Credentials& self, Role role, const Hello& hello, const Nonce& nonce) {
  if (self.secret.empty()) return {};
  const struct {
    Hello hello;
    Nonce nonce;
    std::uint64_t role;
  } statement{hello, nonce, role};
  return hmac(self.secret, {reinterpret_cast<const std::uint8_t*>(&statement), sizeof statement});
}

// A new socket has room for any record, so a short write means that it has ended.
template <class Record>
bool say(Socket& socket, const Record& record, const Descriptor* passed = nullptr) {
  return socket.write(&record, sizeof record, passed) == sizeof record;
}

}  // namespace

Dialling::Dialling(const Credentials& self, Socket dialled, bool local, const LinkName& link,
                   std::uint32_t cable)
    : socket(std::move(dialled)),
      self_(self),
      local_(local),
      hello_{.token = half_of(self.token, kDialler),
             .group = link.group,
             .version = kProtocolVersion,
             .from = self.rank,
             .to = link.peer,
             .channel = link.channel,
             .cable = cable,
             .nonce = {},
             .checksum = 0} {
  fill_at_random(hello_.nonce);
  hello_ = sealed(hello_);
}

Dialling::Outcome Dialling::advance(const Descriptor* memory) {
  using enum Outcome;
  if (!greeted_) {
    if (!socket.connected()) return socket.ended() ? Failed : Pending;
    if ((local_ && !socket.peer_is_same_user()) || !say(socket, hello_)) return Failed;
    greeted_ = true;
  }
  if (!challenge_.read(socket)) return socket.ended() ? Failed : Pending;

  const Challenge& challenge = challenge_.record;
  if (!intact(challenge) || !same_bytes(challenge.token, half_of(self_.token, kListener))) {
    return Failed;
  }
  const Role role = challenge.retired != 0 ? kListenerOfRetiredGroup : kListener;
  if (!same_bytes(challenge.proof, proof_of(self_, role, hello_, challenge.nonce))) {
    return OtherSecret;
  }
  if (challenge.retired != 0) return Retired;
  const Response response{proof_of(self_, kDialler, hello_, challenge.nonce), 0};
  return say(socket, sealed(response), memory) ? Connected : Failed;
}

Answering::Outcome Answering::advance() {
  using enum Outcome;
  const Hello& hello = hello_.record;
  if (!greeted_) {
    if (local_ && !socket.peer_is_same_user()) return Refused;
    if (!hello_.read(socket)) return socket.ended() ? Refused : Pending;
    greeted_ = intact(hello) && same_bytes(hello.token, half_of(self_.token, kDialler)) &&
               hello.version == kProtocolVersion && hello.to == self_.rank && hello.from >= 0 &&
               hello.from < self_.ranks && hello.from != self_.rank && hello.cable < kMostCables;
    return greeted_ ? Greeted : Refused;
  }
  if (!response_.read(socket, local_ ? &memory : nullptr)) {
    return socket.ended() ? Refused : Pending;
  }
  const bool proven = intact(response_.record) &&
                      same_bytes(response_.record.proof, proof_of(self_, kDialler, hello, nonce_));
  return proven ? Admitted : Refused;
}

void Answering::challenge(bool retired) {
  fill_at_random(nonce_);
  const Role role = retired ? kListenerOfRetiredGroup : kListener;
  say(socket, sealed(Challenge{half_of(self_.token, kListener), nonce_,
                               proof_of(self_, role, hello_.record, nonce_), retired, 0}));
}

}  // namespace ring
