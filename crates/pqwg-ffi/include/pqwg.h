/* Post-quantum WireGuard for C: one tunnel to one peer, with no I/O of its own.
 *
 * Names, layouts and values are those of BoringTun's wireguard_ffi.h, so include only one of the
 * two. The keys decide the suite. Any thread may call any function, also on a shared tunnel, if it
 * has 128 KiB of stack to spare. No call unwinds into its caller or installs a handler. A tunnel
 * must not be used on both sides of a fork. */

#ifndef PQWG_H
#define PQWG_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Keys */

struct x25519_key {
    uint8_t key[32];
};

/* 32 random bytes. As "SUITE:" and their base64, they are also a private key of any other suite.
 * Aborts if the system has no random bytes, since it could not say so. */
struct x25519_key x25519_secret_key(void);

/* The public key in the suite "wireguard". */
struct x25519_key x25519_public_key(struct x25519_key private_key);

/* The public key, as text, of a private key of any suite; or NULL if that is not one. */
const char *pqwg_public_key(const char *private_key);

const char *x25519_key_to_base64(struct x25519_key key);
const char *x25519_key_to_hex(struct x25519_key key);

/* Wipes and frees a string from one of the three functions above. Ignores NULL. */
void x25519_key_to_str_free(const char *text);

/* 1 if the text is the base64 of 32 bytes that are not all zero. Else 0, also for a key of any
 * suite but "wireguard". */
int check_base64_encoded_x25519_key(const char *text);

/* Logging */

/* Has `log` told why a call failed. A line holds no secret, and lives until `log` returns. Anyone
 * who can send you a bad datagram can cause one. Only the first function is taken: later calls,
 * and NULL, give false. */
bool set_logging_function(void (*log)(const char *line));

/* Tunnels */

struct wireguard_tunnel;

/* Takes keys as `pqwgd genkey`, `pubkey` and `genpsk` print them, or 32-byte ones in hex.
 * `preshared_key` may be NULL. `keep_alive` is in seconds, and 0 is none. The low 24 bits of
 * `index` are the high 24 of the tunnel's receiver indexes.
 * Gives NULL, and logs why, if a key is bad or the two are of different suites. */
struct wireguard_tunnel *new_tunnel(const char *private_key, const char *peer_key,
                                    const char *preshared_key, uint16_t keep_alive, uint32_t index);

/* No other call on the tunnel may be running. Ignores NULL. */
void tunnel_free(struct wireguard_tunnel *tunnel);

enum result_type {
    WIREGUARD_DONE = 0,       /* nothing to do */
    WRITE_TO_NETWORK = 1,     /* send `size` bytes of `dst` to the peer */
    WIREGUARD_ERROR = 2,      /* `size` is a pqwg_error */
    WRITE_TO_TUNNEL_IPV4 = 4, /* `dst` has a packet of `size` bytes from the peer */
    WRITE_TO_TUNNEL_IPV6 = 6
};

struct wireguard_result {
    enum result_type op;
    size_t size;
};

/* The numbers are BoringTun's. */
enum pqwg_error {
    PQWG_BUFFER_TOO_SMALL = 0,
    PQWG_TICKS_TOO_SLOW = 1, /* a handshake's datagrams were fetched 2 s or more apart */
    PQWG_DUPLICATE = 2,      /* a handshake message came again, as it may on a healthy link */
    PQWG_WRONG_SUITE = 3,
    PQWG_WRONG_KEY = 5,
    PQWG_STALE_TIMESTAMP = 7,
    PQWG_BAD_MAC = 8,
    PQWG_BAD_TAG = 9,
    PQWG_REPLAY = 11,
    PQWG_INVALID = 12, /* a malformed datagram, or a NULL buffer with a size */
    PQWG_NO_SESSION = 13,
    PQWG_UNUSABLE = 14, /* the tunnel is NULL, or has met a bug and can only be freed */
    PQWG_EXPIRED = 15
};

/* A `dst` of this size is always enough. It needs 1232 bytes for a post-quantum handshake, and 32
 * more than a packet to encrypt that. It may overlap `src`. */
enum { MAX_WIREGUARD_PACKET_SIZE = 65600 };

/* A handshake message can be three datagrams, and each call returns one. So after WRITE_TO_NETWORK,
 * call wireguard_read with a `src_size` of 0 until it gives something else. */

/* Encrypts an IP packet. Without a session the packet waits, and a handshake starts. */
struct wireguard_result wireguard_write(const struct wireguard_tunnel *tunnel, const uint8_t *src,
                                        uint32_t src_size, uint8_t *dst, uint32_t dst_size);

/* Takes a datagram from the network. Check the source address of a packet that it gives. */
struct wireguard_result wireguard_read(const struct wireguard_tunnel *tunnel, const uint8_t *src,
                                       uint32_t src_size, uint8_t *dst, uint32_t dst_size);

/* Runs the timers. Call it at least once a second. */
struct wireguard_result wireguard_tick(const struct wireguard_tunnel *tunnel, uint8_t *dst,
                                       uint32_t dst_size);

/* Starts a new handshake, even if one is running. */
struct wireguard_result wireguard_force_handshake(const struct wireguard_tunnel *tunnel,
                                                  uint8_t *dst, uint32_t dst_size);

struct stats {
    int64_t time_since_last_handshake; /* in seconds, or -1 without a session */
    size_t tx_bytes;                   /* of IP packets */
    size_t rx_bytes;
    float estimated_loss;  /* from 0 to 1 */
    int32_t estimated_rtt; /* of the last handshake that we began, in milliseconds, or -1 */
    uint8_t reserved[56];
};

struct stats wireguard_stats(const struct wireguard_tunnel *tunnel);

#ifdef __cplusplus
}
#endif

#endif
