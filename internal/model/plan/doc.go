// Package plan works out what an ADD will do, from its configuration and from facts about the host.
// It changes nothing and does no I/O of its own: it asks the Facts and the Container that it is given.
//
// A Plan is a config.Network with the questions settled that a conflist leaves open: the backend,
// each link's MTU and master, and who serves each entry. An ADD uses it in four steps:
//
//  1. New makes the plan. Its Network is what must exist before the delegates run.  plan.go, link.go, network.go
//  2. Intent returns the record to store first, so that a killed ADD can be undone.  intent.go
//  3. The caller runs the record's Steps and the builtin driver.                    steps.go, builtin.go
//  4. Complete adds what only their result can tell: addresses, veths, the subnets
//     and ports that follow from those, and warnings.                               complete.go
//
// DEL, CHECK and GC make a plan too, when they have no record to go by. So New never fails. It notes
// in Fault why an ADD could not work, and leaves the rest of the plan as usable as it can.
//
// # Who serves an entry
//
// An entry becomes a Step, which is a call of its plugin, unless we do its work ourselves:
//
//	loopback  Always ours.
//	firewall  Ours, unless it asks for what only the stock plugin does, or a link is not a stock one.
//	portmap   Ours under nftables or "builtin", unless the entry is opaque: it has raw rule text, or
//	          names another backend than the network's.
//	bridge    Ours under "builtin", if the builtin driver implements all of its keys.
//	ptp       The same.
//
// A Step's configuration is the entry as a runtime would pass it, with the plan's decisions written in.
package plan
