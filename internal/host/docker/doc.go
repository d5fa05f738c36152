// Package docker finds out what is needed to attach Nomad's Docker allocations again after a
// restart of dockerd. It changes nothing.
//
// It has two sources. The daemon says which namespace an allocation has now. The runtime's CNI
// library says what the ADD was: it keeps a copy of each that has succeeded, until its DEL has too.
//
// Both are read with code of our own. Docker's client and that library would link net/http, whose
// start-up every CNI call would pay for.
package docker
