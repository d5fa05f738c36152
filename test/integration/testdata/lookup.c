// lookup NAME prints the addresses that libc finds for a name, one on each line.
#include <netdb.h>
#include <stdio.h>
#include <sys/socket.h>

int main(int argc, char **argv)
{
	struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *found;
	int error = argc == 2 ? getaddrinfo(argv[1], NULL, &hints, &found) : EAI_FAIL;
	if (error != 0) {
		puts(error == EAI_NONAME ? "no such name" : gai_strerror(error));
		return 0;
	}
	for (; found != NULL; found = found->ai_next) {
		char text[64];
		if (getnameinfo(found->ai_addr, found->ai_addrlen, text, sizeof text, NULL, 0, NI_NUMERICHOST) == 0)
			puts(text);
	}
	return 0;
}
