// Package conntrack lists the connections that the kernel tracks, and deletes or marks them.
//
// Listing and changing are separate steps, so that a caller can do the slow one without a
// lock. A listing is a walk through the kernel's table, which locks each hash
// bucket in turn. That takes milliseconds even when the table is nearly empty.
//
// List offers every connection to a function, and ListWithEnd has the kernel find those of some
// addresses. A Filter lists UDP flows, and has the kernel
// leave out as many of the others as it can. A Watch starts that walk early. A Filter
// avoids the walk altogether if the table is small enough to be read from /proc.
package conntrack
