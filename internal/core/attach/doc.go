// Package attach carries out the CNI commands: Add, Del, Check, GC and Status.
//
// An ADD has two transactions, and makes the container's interfaces between them, so that no
// delegate runs under the host lock:
//
//  1. Make the plan, lock the attachment, and undo what an earlier call left.  add.go, repeat.go
//  2. Prepare: store the network and the intent. The bridge now exists.        publish.go
//  3. Build: run the driver, and describe what it made in the record.          create.go
//  4. Publish: store the record. The ports now answer.                         publish.go
//  5. Deliver the result to the runtime.                                       publish.go
//
// If step 3, 4 or 5 fails, package detach undoes the attachment. If the process is killed, the
// next call finds the intent and does that. An ADD for an attachment that is intact goes from
// step 1 straight to step 4.
//
// DEL and CHECK work from the record. Where there is none, because stock plugins attached the
// container or the record is lost, infer.go makes one from the conflist, the leases and the links.
//
// An ADD that finds its pool full waits for other attachments' locks, since those calls may be freeing an
// address. It does so only after its own rollback, so that no call waits for it in turn.
package attach
