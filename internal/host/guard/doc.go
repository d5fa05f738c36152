// Package guard keeps the guards that outlast a flush of the firewall. They are tc filters on the
// host's links to containers.
//
// A filter has no state, so where that is needed it leaves the judging to netfilter. A rule gives a
// pass mark, which is a bit of the mark, to the packets that may pass, and the filter drops those that lack
// it. Without the rules nothing has a pass mark. So a filter goes on after its rules, and comes off before.
//
//	sync.go        Attach and Detach, the syncers for any guard, a feature's too
//	loopback.go    keeps 127.0.0.0/8 off the links that have route_localnet on
//	published.go   keeps routed clients from the ports that are not mapped
//	wanted.go      says which links get those two, and has the table of their pass marks
//
// Both repeat a rule of package firewall, which still does the work on a kernel without tc.
package guard
