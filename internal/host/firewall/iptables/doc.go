// Package iptables makes the iptables ruleset match a model.Rules, through whichever variant,
// legacy or nft, the host's iptables command is.
//
// A comparison reads a Listing (read.go), works out a script from it without any I/O (the
// diff functions, which sync.go calls), and hands that to one iptables-restore (command.go).
// Rules are compared as text, so they are spelled just as iptables-save prints them.
//
// The nft variant's iptables-save starts over whenever any program commits, so on a busy host it
// may never end. A large ruleset is therefore read by chain name.
//
// A forwarded packet passes these chains:
//
//	nat PREROUTING      CNI-HOSTPORT-DNAT    exemptions, then a jump for each container's ports
//	                      CNI-DN-...         marks the clients to masquerade, and translates
//	mangle FORWARD      NOMAD-CNI-GUARD      the stage firewall.Guard
//	filter FORWARD      Docker's chains
//	                    CNI-FORWARD          the operator's admin chains
//	                    the operator's other drops
//	                    NOMAD-CNI-FORWARD    the stage firewall.Admit
//	                    the host's default
//	nat POSTROUTING     CNI-HOSTPORT-MASQ    masquerades the marked clients
//	                    NOMAD-CNI-MASQ       the stage firewall.SourceNAT
//
// The host's own clients reach CNI-HOSTPORT-DNAT from nat OUTPUT. A packet for the host goes from
// mangle INPUT to NOMAD-CNI-LOOPBACK, which is the stage firewall.Input. On the nftables backend a
// network has only the chains in the filter table here.
//
// The NOMAD-CNI chains are ours alone, and are replaced whole (network.go). The CNI chains
// are shared with the stock plugins, whose rules ours equal to the letter, so that either
// can remove the other's (shared.go, ports.go, stock.go). There we edit rule by rule. The
// admin chains are the operator's, and we put back what a flush takes from them (admin.go).
package iptables
