// The loop of light.py: each connection sends one ready-made request, waits for its reply, and
// sends it again. It knows no protocol. A reply must equal a model, except where a mask is zero.

#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

enum { MOST_EVENTS = 256, SILENCE_MS = 20000 };

struct exchange {
    const uint8_t *request;
    size_t request_bytes;
    const uint8_t *model;
    const uint8_t *mask;
    size_t reply_bytes;
    uint8_t *received;  // What was read last, which tells why a reply was wrong.
    size_t received_capacity;
};

struct connection {
    int fd;
    size_t matched_bytes;
};

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

// The sockets block, but with one request in flight there is always room.
static int send_request(const struct connection *to, const struct exchange *exchange) {
    for (size_t sent = 0; sent < exchange->request_bytes;) {
        size_t left = exchange->request_bytes - sent;
        ssize_t count = send(to->fd, exchange->request + sent, left, MSG_NOSIGNAL);
        if (count < 0) return -errno;
        sent += count;
    }
    return 0;
}

// Returns 1 if the reply is now whole, 0 if more is to come, or a negative errno.
static int receive_reply(struct connection *from, const struct exchange *exchange) {
    ssize_t count = recv(from->fd, exchange->received, exchange->received_capacity, 0);
    if (count <= 0) return count ? -errno : -ECONNRESET;
    size_t at = from->matched_bytes;
    if (at + count > exchange->reply_bytes) return -EBADMSG;
    for (ssize_t n = 0; n < count; n++, at++)
        if ((exchange->received[n] ^ exchange->model[at]) & exchange->mask[at]) return -EBADMSG;
    from->matched_bytes = at % exchange->reply_bytes;
    return at == exchange->reply_bytes;
}

static int64_t keep_busy(int epoll, int in_flight, const struct exchange *exchange, double end) {
    struct epoll_event events[MOST_EVENTS];
    int64_t replies = 0;
    while (in_flight) {
        int ready = epoll_wait(epoll, events, MOST_EVENTS, SILENCE_MS);
        if (ready == 0) return -ETIMEDOUT;
        if (ready < 0 && errno != EINTR) return -errno;
        int goes_on = now() < end;
        for (int n = 0; n < ready; n++) {
            int outcome = receive_reply(events[n].data.ptr, exchange);
            if (outcome == 1) {
                replies++;
                if (goes_on) outcome = send_request(events[n].data.ptr, exchange);
                else in_flight--;
            }
            if (outcome < 0) return outcome;
        }
    }
    return replies;
}

// Returns the number of replies once no request is in flight, or a negative errno.
int64_t run_closed_loop(const int *fds, int count, const struct exchange *exchange, double seconds) {
    double end = now() + seconds;
    struct connection *connections = calloc(count, sizeof *connections);
    int epoll = epoll_create1(0);
    int64_t outcome = connections && epoll >= 0 ? 0 : -errno;
    for (int n = 0; n < count && !outcome; n++) {
        connections[n].fd = fds[n];
        struct epoll_event readable = {.events = EPOLLIN, .data.ptr = &connections[n]};
        if (epoll_ctl(epoll, EPOLL_CTL_ADD, fds[n], &readable)) outcome = -errno;
        else outcome = send_request(&connections[n], exchange);
    }
    if (!outcome) outcome = keep_busy(epoll, count, exchange, end);
    close(epoll);
    free(connections);
    return outcome;
}
