/* ping ADDRESS PRIVATE_KEY_FILE PEER_KEY_FILE PRESHARED_KEY_FILE
 *
 * Connects to port 51820 of ADDRESS, and pings 10.0.0.1 from 10.0.0.2 through the tunnel. It has
 * the least that works: a tick each second, and one datagram fetched for each tick. */

#define _POSIX_C_SOURCE 200809L

#include <arpa/inet.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>

#include "check.h"
#include "pqwg.h"

enum { PINGS = 3, MAX_TICKS = 30, PING_SIZE = 1000, MAX_KEY_FILE = 1 << 20 };

static uint8_t out[MAX_WIREGUARD_PACKET_SIZE];

static void print_line(const char *line) {
    fprintf(stderr, "%s\n", line);
}

static char *read_file(const char *path) {
    FILE *file = fopen(path, "r");
    char *text = calloc(MAX_KEY_FILE + 1, 1);
    CHECK(file && text && fread(text, 1, MAX_KEY_FILE, file) > 0);
    fclose(file);
    return text;
}

static void set_checksum(uint8_t *bytes, size_t size, size_t at) {
    uint32_t sum = 0;
    for (size_t i = 0; i < size; i += 2)
        sum += (uint32_t)bytes[i] << 8 | bytes[i + 1];
    while (sum >> 16)
        sum = (sum & 0xffff) + (sum >> 16);
    bytes[at] = (uint8_t)(~sum >> 8);
    bytes[at + 1] = (uint8_t)~sum;
}

static void make_ping(uint8_t *packet, uint8_t number) {
    const uint8_t headers[] = {
        0x45, 0, PING_SIZE >> 8, PING_SIZE & 0xff, 0, 0, 0, 0, 64, 1, 0, 0, /* IPv4, with ICMP */
        10, 0, 0, 2, 10, 0, 0, 1,
        8, 0, 0, 0, 0, 1, 0, number, /* an echo request */
    };
    memset(packet, number, PING_SIZE);
    memcpy(packet, headers, sizeof headers);
    set_checksum(packet, 20, 10);
    set_checksum(packet + 20, PING_SIZE - 20, 2);
}

/* True if there was a datagram to send. */
static bool transmit(int udp, struct wireguard_result result) {
    if (result.op == WRITE_TO_NETWORK)
        CHECK(send(udp, out, result.size, 0) == (ssize_t)result.size);
    return result.op == WRITE_TO_NETWORK;
}

int main(int count, char **arguments) {
    CHECK(count == 5 && set_logging_function(print_line));
    char *keys[] = {read_file(arguments[2]), read_file(arguments[3]), read_file(arguments[4])};
    struct wireguard_tunnel *tunnel = new_tunnel(keys[0], keys[1], keys[2], 25, 7);
    CHECK(tunnel);
    for (size_t i = 0; i < 3; i++)
        free(keys[i]);

    struct sockaddr_in peer = {.sin_family = AF_INET, .sin_port = htons(51820)};
    int udp = socket(AF_INET, SOCK_DGRAM, 0);
    CHECK(inet_pton(AF_INET, arguments[1], &peer.sin_addr) == 1);
    CHECK(connect(udp, (struct sockaddr *)&peer, sizeof peer) == 0);

    uint8_t ping[PING_SIZE], datagram[2048], sent = 0, answered = 0;
    for (int ticks = 0; answered < PINGS;) {
        if (sent == answered && wireguard_stats(tunnel).time_since_last_handshake >= 0) {
            make_ping(ping, sent++);
            CHECK(transmit(udp, wireguard_write(tunnel, ping, sizeof ping, out, sizeof out)));
        }
        struct pollfd readable = {.fd = udp, .events = POLLIN};
        if (poll(&readable, 1, ticks ? 1000 : 0) == 0) {
            CHECK(ticks++ < MAX_TICKS);
            transmit(udp, wireguard_tick(tunnel, out, sizeof out));
            continue;
        }
        ssize_t size = recv(udp, datagram, sizeof datagram, 0);
        CHECK(size > 0);
        struct wireguard_result result =
            wireguard_read(tunnel, datagram, (uint32_t)size, out, sizeof out);
        while (transmit(udp, result))
            result = wireguard_read(tunnel, NULL, 0, out, sizeof out);
        if (result.op == WRITE_TO_TUNNEL_IPV4) {
            /* An echo reply, with what we sent. */
            CHECK(result.size == PING_SIZE && out[20] == 0);
            CHECK(memcmp(out + 24, ping + 24, PING_SIZE - 24) == 0);
            answered++;
        }
    }

    struct stats stats = wireguard_stats(tunnel);
    printf("sent %zu bytes, received %zu\n", stats.tx_bytes, stats.rx_bytes);
    tunnel_free(tunnel);
    return 0;
}
