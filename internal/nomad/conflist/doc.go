// Package conflist finds the networks that a host is configured for, and shows each file as a
// runtime would see it, down to the place where it would fail.
//
// [Locate] decides where the files are, [Load] reads them, and [Locations.Configuration] adds
// the networks that a feature configures without a conflist. Every command and the agent find
// their networks that way. A CNI call does not, since the runtime sends it the configuration.
//
// The package does not use libcni, which would link an HTTP client into every CNI call, and
// which reports no positions.
package conflist
