// fetch HOST: print the answer to a request for http://HOST/. Tests link it with musl, for the sake of its resolver.
#include <netdb.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *found;
	int failure = argc == 2 ? getaddrinfo(argv[1], "80", &hints, &found) : EAI_NONAME;
	if (failure) {
		fprintf(stderr, "look up: %s\n", gai_strerror(failure));
		return 1;
	}
	int server = socket(found->ai_family, SOCK_STREAM, 0);
	if (connect(server, found->ai_addr, found->ai_addrlen) < 0) {
		perror("connect");
		return 1;
	}
	dprintf(server, "GET / HTTP/1.0\r\nHost: %s\r\n\r\n", argv[1]);
	char answer[4096];
	for (ssize_t size; (size = read(server, answer, sizeof answer)) > 0;)
		fwrite(answer, 1, size, stdout);
	return 0;
}
