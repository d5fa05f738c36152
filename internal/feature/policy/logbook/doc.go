// Package logbook keeps what the kernel has counted under a policy, by job.
//
// The kernel counts by address, and knows no rule's name. Its counts are therefore collected into the
// [Book] before their meaning changes: before the policy does, and before an address passes to another job.
//
// Containers stop far more often than that, on a large cluster many times a second. So a stop only leaves a
// [Departure], which says whose the address was. A collection is due when an address that has one is given
// out again. The agent also collects every minute, so that a flush or a reboot loses little.
//
//	book.go        the file on disk, and its bounds
//	departures.go  the files of the addresses that have been given up
//	credit.go      turns counts into the book's flows and denials
//
// A collection holds [Files.Lock]. A transaction may take it under the host lock, but not the other way round.
package logbook
