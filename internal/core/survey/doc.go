// Package survey is what doctor's checks share, whether they are the core's or a feature's.
//
// Take looks at the host once: its conflists, records, rules and containers. Each check
// reads that Survey and reports a Finding to it. Where a simulated packet is dropped, the
// Blame functions name the firewall that dropped it, and give a fix in that firewall's
// own commands. Nothing here changes the host.
//
// A feature brings its checks by implementing Checker. The core's checks, and the order of
// all, are in package doctor.
package survey
