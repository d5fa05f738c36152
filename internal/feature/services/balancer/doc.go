// Package balancer is the nftables table that sends a connection for a service's address to one of its instances.
//
// It has two maps for each family. "services" leads from an address to the chain for its number of instances.
// That chain draws a number, and in the chain "translate" the map "instances" leads from the address and the number
// to an instance. So a connection costs the same however many services there are, and a change of one is a few elements.
//
//	prerouting    translates the connections of the containers that may use services
//	output        translates the host's, or refuses them
//	forward       refuses what was not translated, and keeps closed the containers' ports that "ingress" closes
//	postrouting   keeps a container's own address as the source, unless it has reached itself
//	from_host     gives the host's connection the source that fits its instance
//
// The rules depend only on the networks. table.go has what they are made from, elements.go the services,
// pick.go and rules.go the chains, and flows.go the tracked flows that a change makes stale.
package balancer
