// A stand-in for an engine, with the kinds of call that a careless wrapper would break. The tests count on its lines.
#include <cstdio>
#include <cstring>
#include <stdexcept>
#include <sys/socket.h>
#include <unistd.h>

struct task { int id; };

__attribute__((noipa)) double mixed(long a, long b, long c, long d, long e, long f, long g, long h, double x) {
    return (a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f + 7 * g + 8 * h) * x;
}

__attribute__((noipa)) int post(const task *task,
                                bool fail) {
    std::fflush(stdout);
    if (fail) throw std::runtime_error("bad request");
    return task != nullptr;
}

int main() {
    int ends[2];
    char buffer[64];
    socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
    for (const char *piece : {"POST / HTTP/1.1\r\nAuthorization: secret\r\nx-REQ", "uest-id: r-1\r\n\r\nsecret"}) {
        if (write(ends[0], piece, std::strlen(piece)) < 0 || recv(ends[1], buffer, sizeof buffer, 0) < 0) return 1;
    }
    task valid{77};
    try {
        post(&valid, true);
    } catch (const std::exception &error) {
        std::printf("%s, ", error.what());
    }
    post(reinterpret_cast<const task *>(0xdead0000), false);
    std::printf("%.1f", mixed(1, 2, 3, 4, 5, 6, 7, 8, 0.5));
}
