// Package firewall describes the packet rules that the host should have, as data. RulesOf
// builds them from a model.Rules, and the subpackages iptables and nftables make the kernel
// match. Evaluator runs a connection through the same rules without a kernel, so that nobody
// needs a second copy of what they decide.
//
// A forwarded packet meets the stages in this order:
//
//	prerouting   Exempt     leaves a listener's address to the host           rules.go
//	             (DNAT)     sends a mapped port to its container              forwards.go
//	forward      Guard      lets a settled connection go on at once           early_exit.go
//	                        drops 127.0.0.0/8 on the links to containers      guard.go
//	                        drops the clients that may not connect            access.go
//	                        clamps the MSS, and drops invalid packets         rules.go, masquerade.go
//	             (others)   the operator's own rules, which may drop it
//	             Admit      accepts it, to overrule the host's default        admit.go
//	postrouting  SourceNAT  masquerades outbound traffic, and some clients    masquerade.go
//
// Only a connection's first packet meets the stages that translate. A packet for the host meets the
// stage Input in place of the last three, which also drops 127.0.0.0/8.
//
// The host's own packets are not forwarded. They meet only Exempt and DNAT, in the output
// hook, and then SourceNAT. So no limit on access applies to the host.
//
// Guard tests a client in three steps: a port on 127.0.0.1 is closed to all, then allowFrom
// limits the mapped ports, and then ingress limits connections straight to a container. A
// subnet's neighbours on other hosts, which are in its Span, skip the last two.
//
// Each network's rules are in its own backend, except those of Admit. They are always in
// iptables, because no other table can undo a drop in its FORWARD chain.
//
// A rule's comment starts with its subnet. A syncer replaces every rule of a subnet that is
// wanted, and keeps those of an unknown one while they may serve a container.
package firewall
