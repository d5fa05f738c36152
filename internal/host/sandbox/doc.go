// Package sandbox works inside containers' network namespaces.
//
// There are two ways to reach one. A [Netns] is an open namespace, which the calling thread can
// enter. A model.Sandbox, as a record stores it, names the namespace by the ID that the host's
// netlink has for it. The functions that take only that need no path, so they still work when the
// runtime has unmounted the namespace and some process keeps it alive.
package sandbox
