#!/usr/bin/env bash
# Shows that the simulator, the model check and the race tests can fail. It breaks one rule at a time
# in a temporary copy of the crate, and expects the matching invariant to catch it. One build holds
# all the breaks, each behind a test of $PQWG_MUTANT.
set -euo pipefail

root=$(cd "$(dirname "$0")/../../../.." && pwd)
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT

# The copy has a path of its own in the workspace, so it shares all other build products.
cp -R "$root/crates/pqwg-core" "$copy/broken"
cp -R "$root/Cargo.lock" "$root/tests" "$copy"
ln -s "$root/crates" "$copy/crates"
sed -e 's/^members = .*/members = ["broken"]/' -e '/^default-members/d' \
    -e 's|"crates/pqwg-core"|"broken"|' "$root/Cargo.toml" >"$copy/Cargo.toml"
cat >>"$copy/broken/src/lib.rs" <<'RUST'
fn broken(rule: &str) -> bool {
    static CHOSEN: std::sync::OnceLock<Option<String>> = std::sync::OnceLock::new();
    CHOSEN.get_or_init(|| std::env::var("PQWG_MUTANT").ok()).as_deref() == Some(rule)
}
RUST

rules=()
complaints=()
checkers=()

# mutant RULE COMPLAINT FILE CODE REPLACEMENT: in the replacement, @ is the code, and BROKEN the test.
mutant() {
    local file=$copy/broken/src/$3 source before after
    source=$(<"$file")
    before=${source%%"$4"*}
    after=${source#*"$4"}
    if [[ $before == "$source" || $after == *"$4"* ]]; then
        echo "$3 should hold this exactly once: $4" >&2
        exit 2
    fi
    local replacement=${5//BROKEN/crate::broken(\"$1\")}
    printf '%s\n' "$before${replacement%%@*}$4${replacement#*@}$after" >"$file"
    rules+=("$1")
    complaints+=("$2")
    checkers+=("$checker")
}

checker=simulate
mutant 'counters do not advance' 'nonce was repeated' session.rs \
    'next.checked_add(count as u64)' '@.map(|end| end - u64::from(BROKEN))'
mutant 'both directions share a key' 'nonce was repeated' handshake/mod.rs \
    'transcript.split()' '{ let [a, b] = @; [a.clone(), if BROKEN { a } else { b }] }'
mutant 'no replay window' 'delivered twice' session.rs \
    'window.admit(packets[i].counter)' '(@ || BROKEN)'
mutant 'no source check' "wrong peer's" device/open.rs \
    'self.owns(peer, header.source)' '@ || BROKEN'
mutant 'sends on a dead session' 'expired key' device/seal.rs \
    'last.age(self.now) < SEND_UNTIL' '@ || BROKEN'
mutant 'receives on a dead session' 'expired key' device/open.rs \
    '!session.is_alive(now.monotonic)' '@ && !BROKEN'
mutant 'sessions survive a new key' 'outlived the keys' device/pairings.rs \
    'self.erase_sessions_unless(|_| false);' 'if !BROKEN { @ }'
mutant 'held packets have no limit' 'memory grew' peer/held.rs \
    'self.cost + cost > limit()' '@ && !BROKEN'
mutant 'answers never expire' 'memory did not return' session_index.rs \
    'self.answered_by_age.first()?' '(if BROKEN { return None } else { @ })'
mutant 'idle keys are never erased' 'memory did not return' device/locked.rs \
    'Some(session.born + REJECT_AFTER_TIME)' '@.filter(|_| !BROKEN)'
mutant 'silence starts no handshake' 'did not resume' peer/timers.rs \
    'self.unanswered.get_or_insert(now + UNANSWERED_TIMEOUT);' 'if !BROKEN { @ }'
mutant 'timestamps follow the clock back' 'did not resume' time.rs \
    'now.max(last + Duration::from_nanos(1))' 'if BROKEN { now } else { @ }'
mutant 'endpoints do not roam' 'did not resume' device/locked.rs \
    'self.state.path.replace(path)' '!(BROKEN && self.state.path.is_some()) && @'

checker=explore
mutant 'our half is not recorded' 'old key is accepted' peer_keys.rs \
    'own_key: Some(pair.own)' '@.filter(|_| !BROKEN)'
mutant 'confirms before it has stored' 'does not finish' control/succession.rs \
    'Ok(tag) if view.agreed() == Some(pair.name())' '@ || BROKEN'
mutant 'goes on from an unstored pair' 'session was cut' control/succession.rs \
    '!view.is_stored' '@ && !BROKEN'
mutant 'both sides lead' 'does not finish' peer_keys.rs \
    'self.own < self.theirs' '@ || BROKEN'
mutant 'answers with another pair' 'does not finish' control/succession.rs \
    'Some((own, theirs)) = view.keys.agreed(view.own)' '@.filter(|_| !BROKEN)'
mutant 'takes only its newest key' 'does not finish' control/succession.rs \
    'since(view.own, suite, view.keys.own_key)' '@.rev().take(if BROKEN { 1 } else { 9 })'
mutant 'a next pair is replaced' 'no pair in common' control/mod.rs \
    'if !has_next' '@ || BROKEN'
mutant 'pairs are mixed' 'old key is accepted' peer_keys.rs \
    '[next].into_iter()' '@.chain(self.current(own).map(|it| (it.0, next.1)).filter(|it| BROKEN && it.0.suite() == it.1.suite()))'
mutant 'older keys of ours are answered' 'old key is accepted' peer_keys.rs \
    'since(own, theirs.suite(), self.own_key' '@.filter(|_| !BROKEN)'
mutant 'a key in use is retired' 'no pair in common' peer_keys.rs \
    'since_current.chain(in_pairs)' '@.filter(|_| !BROKEN)'
mutant 'a dead next pair is kept' 'does not finish' control/succession.rs \
    'Message::Retired(key) if view.policy.key_updates' '@ && !BROKEN'

checker=race
mutant 'each confirmation has a session' 'delivered twice' device/respond.rs \
    'return Ok(first);' 'if BROKEN { return Ok(session); } @'
mutant 'a copy is looked for only once' 'answered twice' device/respond.rs \
    'if index.has_answered(&transcript_hash)' '@ && !BROKEN'
mutant 'a late answer outlives its key' 'outlived its keys' device/respond.rs \
    'locked.check_current(made_in, timestamp)?;' 'if !BROKEN { @ }'

# build TARGET…: prints the path of that test program.
build() {
    cargo test --target-dir "${CARGO_TARGET_DIR:-$root/target}" -p pqwg-core "$@" \
        --no-run --message-format json-render-diagnostics |
        sed -n 's/.*"executable":"\([^"]*\)".*/\1/p'
}

# shellcheck disable=SC2317 # It is called by its name in `checkers`.
simulate() {
    local seed said
    # In some seeds another invariant fails first.
    for seed in {0..199}; do
        said=$(PQWG_MUTANT=$1 PQWG_SEEDS=$seed "$simulator" the_invariants_hold 2>&1) && continue
        echo "$said"
        [[ $said != *"$2"* ]] || return 1
    done
}

explore() {
    PQWG_MUTANT=$1 "$unit_tests" control::tests::model 2>&1
}

# shellcheck disable=SC2317 # As above.
race() {
    PQWG_MUTANT=$1 "$unit_tests" device::tests::races 2>&1
}

cd "$copy"
simulator=$(build --test simulation)
unit_tests=$(build --lib)
if ! PQWG_SEEDS=0..4 "$simulator" the_invariants_hold >/dev/null || ! explore none >/dev/null; then
    echo 'the checks fail with no rule broken' >&2
    exit 1
fi

status=0
for i in "${!rules[@]}"; do
    if ! output=$("${checkers[i]}" "${rules[i]}" "${complaints[i]}") && [[ $output == *"${complaints[i]}"* ]]; then
        printf 'caught  %-34s %s\n' "${rules[i]}" "$(grep -m1 -F "${complaints[i]}" <<<"$output")"
    else
        printf 'MISSED  %s\n%s\n' "${rules[i]}" "$(grep -A1 panicked <<<"$output" | head -n 15)"
        status=1
    fi
done
exit "$status"
