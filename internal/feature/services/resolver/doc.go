// Package resolver is the nameserver of the containers on networks with the key "services". It answers for the
// services' domain from memory, and forwards all other queries. It keeps no cache. Only the agent links it.
//
// # The path of a query
//
//	the kernel    drops strangers and floods before they reach a socket: see dns_table.go in package services
//	udp.go        has one goroutine for each gateway, which never waits for anything but the next datagram
//	tcp.go        has one for each connection
//	query.go      refuses what is no plain query, and gives each reply its header and its size
//	zone.go       answers for the services' domain
//	lookup.go     takes any other name to a goroutine of its own, which asks the judges
//	forward.go    asks the upstreams, once for all clients that wait for the same answer
//	upstreams.go  knows in which order, and exchange.go asks each
//
// server.go and sockets.go open and close the sockets, and clients.go bounds each client's share of the rest.
//
// A reply goes out through the socket that had the query. So a server that is told to stop reads no more, finishes
// what it has read, and only then closes. What arrives meanwhile waits in the socket, if systemd has a copy of it.
package resolver
