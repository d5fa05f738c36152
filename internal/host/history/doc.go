// Package history keeps a bounded log of what happened to attachments, and tells from it
// who had an address or a port at some time. Unlike the ledger, the log outlasts a reboot.
//
// A Recorder appends one line of JSON, an Entry, for each event. When the current file is
// full it becomes the older file, whose lines move to an archive. There every job keeps a
// fair share, so that one that crashes in a loop cannot push the others out.
//
// The format is released, and docs/history.md describes it.
package history
