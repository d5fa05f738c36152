// Package guard keeps the guards that outlast a flush of the firewall. They are tc filters on the
// host's links to containers.
//
// A filter has no state, so it leaves the judging to netfilter. The rules give a stamp to the
// packets that they let pass, and the filter drops those that lack it. Without the rules nothing
// has a stamp, and the link is closed.
//
// [Attach] and [Detach] are the syncers for any guard, a feature's too.
package guard
