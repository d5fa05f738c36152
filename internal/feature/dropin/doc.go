// Package dropin lets this binary serve Nomad's mode = "bridge" jobs, whose conflist is built into
// Nomad and cannot name our plugin. docs/drop-in.md describes it for operators.
//
// That conflist runs four stock plugins: loopback, bridge, firewall and portmap. The operator puts
// links with those names, all to this binary, first in Nomad's cni_path. Each of the four calls is
// then a step. The bridge step makes a whole attachment, and the firewall and portmap steps add to it.
//
// # The path of a call
//
//  1. Package plugin sees by the program's name that it was called through a link. It calls
//     Feature.Accept, which reads the settings file and returns the step.
//  2. The loopback step raises lo, and is done. Any other step waits at the gate, which is closed
//     only during `drop-in remove`.
//  3. The step takes the conflist entries that earlier calls have shown from the Note of the network
//     or the record, and puts its own entry among them. With the settings they make one
//     configuration, as if they stood under "delegates" in a conflist of ours.
//  4. The bridge step gives that configuration to package attach, as a call to our own plugin would.
//     The firewall and portmap steps plan from it, and add their share to the record in a transaction.
//  5. A call that is not for a network that we serve ends in attach.ErrNotOurs. Package plugin then
//     runs the stock plugin with the same input.
//
// # The packet's path
//
// The drop-in has no rules of its own. Its networks get the rules of any other network, whose order
// package firewall describes. Each step brings in those that its stock plugin would have written:
//
//	portmap    sends a packet for a mapped port of the host to the container
//	bridge     drops the clients that "ingress" and "allowFrom" do not admit
//	firewall   has the admin chain, NOMAD-ADMIN, see the packet, and accepts what is left
//	bridge     masquerades what a container sends to the outside
//
// `drop-in remove` has the stock plugins write their rules before ours go, so a packet always meets
// one set or the other.
//
// # Files
//
//	feature.go             Feature, which the main functions list
//	step*.go               one call: its dispatch, and each kind of step
//	entries.go             the remembered entries, and the configuration that they amount to
//	settings.go            the settings file, and what holds while it is faulty
//	gate.go                the lock between steps and a hand-over
//	links.go               making, finding and deleting the links
//	handover*.go           giving running containers back to the stock plugins
//	builtin_network.go     Nomad's network, for the commands and the agent, which get no call
//	command.go, doctor.go  `drop-in install` and `drop-in remove`; the check that it is in effect
package dropin
