// Package chain runs a list of CNI plugins as a runtime would, but as one
// transaction: a failed ADD is rolled back, and DEL goes on past errors.
//
// Running plugins needs Linux. [Step] and [Versions] are there on every system.
package chain
