// Package config turns a plugin's input into validated values. It asks nothing of the host: that is
// left to package plan.
//
// A runtime passes two things. ParseCall turns the environment into a Call. Schema.Parse turns the
// standard input, which is our entry of a conflist with the runtime's additions, into a Network.
//
// # From a conflist to a Network
//
// The steps are in parse.go:
//
//  1. Decode the JSON into an Object, whose values stay as they were written.  object.go
//  2. Read the core's simple keys.                                             parse.go, options.go
//  3. Let each Extension read its keys.                                        extension.go
//  4. Read the delegates. Without that key, spell out the default list.        delegate.go, shorthand.go
//  5. Find the faults that involve several keys, the extensions' too.          crosscheck.go
//  6. Refuse keys that look like mistyped ones of ours.                        keys.go
//  7. Warn of valid keys that have no effect.                                  warnings.go
//
// A Delegate keeps its entry as written, to be passed on to its plugin. Beside that it has what we
// need to understand of the entry: a Link with its IPAM, a Portmap or a Firewall. What differs from
// one container to the next, such as port mappings, is read apart, by Network.Request.
//
// # Faults
//
// Keys are read through a Reader, which notes the first fault and goes on with a usable value. So
// the code that reads has no error checks, and the order of its reads decides which fault is
// reported. A fault is an Error, which names the field, the cause and the fix.
//
// # Adding keys
//
// A key of the core is listed in coreKeys, and read into a field of Network in readSimpleKeys.
//
// A feature implements Extension instead, and changes nothing here. Its Keys name its keys, so that
// typos in them are caught. Its ReadKeys reads them with Read, Choose and Reader.Failf, and keeps the
// result with Network.AddSettings. Its other code gets that back with SettingsOf. A program's
// Schema is the list of its features' extensions.
package config
