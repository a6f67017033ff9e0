/* calls SUITE...
 *
 * Calls every function of the header, with good input and bad, and connects two tunnels in memory
 * in each suite. */

#include <string.h>

#include "check.h"
#include "pqwg.h"

/* RFC 7748, section 6.1. */
#define ALICE "77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a"
#define ALICE_PUBLIC "8520f0098930a754748b7ddcb43ef75a0dbf3a0d26381af4eba4a98eaa9b4e6a"
#define ALICE_PUBLIC_BASE64 "hSDwCYkwp1R0i33ctD73Wg2/Og0mOBr066SpjqqbTmo="
#define ZERO_BASE64 "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA="

static char last_line[256];
static uint8_t buffer[MAX_WIREGUARD_PACKET_SIZE];

static void keep_line(const char *line) {
    snprintf(last_line, sizeof last_line, "%s", line);
}

static bool is_error(struct wireguard_result result, enum pqwg_error error) {
    return result.op == WIREGUARD_ERROR && result.size == error;
}

/* Frees `text`. */
static bool equals(const char *text, const char *expected) {
    bool is_equal = strcmp(text, expected) == 0;
    x25519_key_to_str_free(text);
    return is_equal;
}

static void check_keys(void) {
    struct x25519_key alice, first = x25519_secret_key(), second = x25519_secret_key();
    for (size_t i = 0; i < 32; i++)
        CHECK(sscanf(&ALICE[2 * i], "%2hhx", &alice.key[i]) == 1);
    CHECK(memcmp(&first, &second, sizeof first) != 0);
    CHECK(equals(x25519_key_to_hex(x25519_public_key(alice)), ALICE_PUBLIC));
    CHECK(equals(x25519_key_to_base64(x25519_public_key(alice)), ALICE_PUBLIC_BASE64));
    CHECK(equals(pqwg_public_key(ALICE), ALICE_PUBLIC_BASE64));
    CHECK(equals(pqwg_public_key("dwdtCnMYpX08FsFyUbJmRd9ML4frwJkqsXf7pR25LCo"), ALICE_PUBLIC_BASE64));
    x25519_key_to_str_free(NULL);

    CHECK(check_base64_encoded_x25519_key(ALICE_PUBLIC_BASE64) == 1);
    const char *not_base64[] = {NULL, "", "\xff", "AAAA", ZERO_BASE64, ALICE, "pqwg:" ZERO_BASE64};
    for (size_t i = 0; i < sizeof not_base64 / sizeof *not_base64; i++)
        CHECK(check_base64_encoded_x25519_key(not_base64[i]) == 0);
}

static void check_refusals(void) {
    CHECK(!pqwg_public_key("none:" ZERO_BASE64) && strstr(last_line, "unknown suite"));
    CHECK(!new_tunnel(NULL, ALICE, NULL, 0, 0) && strstr(last_line, "the private key is NULL"));
    CHECK(!new_tunnel(ALICE, "\xff", NULL, 0, 0) && strstr(last_line, "the peer's key"));
    CHECK(!new_tunnel(ALICE, ALICE, "", 0, 0) && strstr(last_line, "the preshared key"));
    CHECK(!new_tunnel(ALICE, ALICE_PUBLIC, NULL, 0, 0) && strstr(last_line, "our own"));
    CHECK(!new_tunnel("l3-mlkem768:" ZERO_BASE64, ALICE, NULL, 0, 0));
    CHECK(strstr(last_line, "different suites"));

    CHECK(is_error(wireguard_tick(NULL, buffer, sizeof buffer), PQWG_UNUSABLE));
    CHECK(wireguard_stats(NULL).time_since_last_handshake == -1);
    tunnel_free(NULL);

    struct wireguard_tunnel *tunnel = new_tunnel(ALICE, ALICE, NULL, 0, 0);
    CHECK(wireguard_tick(tunnel, buffer, sizeof buffer).op == WIREGUARD_DONE);
    CHECK(is_error(wireguard_write(tunnel, NULL, 20, buffer, sizeof buffer), PQWG_INVALID));
    CHECK(is_error(wireguard_tick(tunnel, NULL, 2048), PQWG_INVALID));
    CHECK(is_error(wireguard_read(tunnel, buffer, 40, buffer, sizeof buffer), PQWG_INVALID));
    CHECK(is_error(wireguard_force_handshake(tunnel, buffer, 147), PQWG_BUFFER_TOO_SMALL));
    CHECK(buffer[0] == 0 && wireguard_read(tunnel, NULL, 0, buffer, 148).size == 148);
    CHECK(is_error(wireguard_read(tunnel, buffer, 148, buffer, sizeof buffer), PQWG_BAD_MAC));
    tunnel_free(tunnel);
}

/* Passes on the datagram in `buffer`, all that wait behind it, and all that they lead to. */
static void relay(struct wireguard_tunnel *from, struct wireguard_tunnel *to,
                  struct wireguard_result result) {
    while (result.op == WRITE_TO_NETWORK) {
        relay(to, from, wireguard_read(to, buffer, (uint32_t)result.size, buffer, sizeof buffer));
        result = wireguard_read(from, NULL, 0, buffer, sizeof buffer);
    }
    CHECK(result.op == WIREGUARD_DONE);
}

static void check_suite(const char *suite) {
    char private_keys[2][80];
    const char *public_keys[2];
    for (size_t i = 0; i < 2; i++) {
        const char *secret = x25519_key_to_base64(x25519_secret_key());
        snprintf(private_keys[i], sizeof private_keys[i], "%s:%s", suite, secret);
        x25519_key_to_str_free(secret);
        public_keys[i] = pqwg_public_key(private_keys[i]);
    }
    struct wireguard_tunnel *a = new_tunnel(private_keys[0], public_keys[1], ALICE, 0, 1);
    struct wireguard_tunnel *b = new_tunnel(private_keys[1], public_keys[0], ALICE, 0, 2);
    x25519_key_to_str_free(public_keys[0]);
    x25519_key_to_str_free(public_keys[1]);
    CHECK(a && b && wireguard_stats(a).estimated_rtt == -1);
    relay(a, b, wireguard_force_handshake(a, buffer, sizeof buffer));

    const uint8_t packet[48] = {0x60, 0, 0, 0, 0, 8};
    uint8_t datagram[sizeof packet + 32];
    struct wireguard_result result =
        wireguard_write(a, packet, sizeof packet, datagram, sizeof datagram);
    CHECK(result.op == WRITE_TO_NETWORK && result.size == sizeof datagram && datagram[5] == 2);
    result = wireguard_read(b, datagram, sizeof datagram, buffer, sizeof buffer);
    CHECK(result.op == WRITE_TO_TUNNEL_IPV6 && result.size == sizeof packet);
    CHECK(memcmp(buffer, packet, sizeof packet) == 0);
    CHECK(is_error(wireguard_read(b, datagram, sizeof datagram, buffer, 2048), PQWG_REPLAY));
    datagram[20] ^= 1;
    CHECK(is_error(wireguard_read(b, datagram, sizeof datagram, buffer, 2048), PQWG_BAD_TAG));
    CHECK(is_error(wireguard_read(a, datagram, sizeof datagram, buffer, 2048), PQWG_NO_SESSION));

    struct stats stats = wireguard_stats(a);
    CHECK(stats.time_since_last_handshake >= 0 && stats.estimated_rtt >= 0);
    CHECK(stats.tx_bytes == sizeof packet && wireguard_stats(b).rx_bytes == sizeof packet);
    tunnel_free(a);
    tunnel_free(b);
    printf("%s\n", suite);
}

int main(int count, char **arguments) {
    CHECK(!set_logging_function(NULL) && set_logging_function(keep_line));
    CHECK(!set_logging_function(keep_line));
    check_keys();
    check_refusals();
    for (int i = 1; i < count; i++)
        check_suite(arguments[i]);
    return 0;
}
