// Package chain runs a list of CNI plugins as a runtime would, but as one
// transaction: a failed ADD is rolled back, and DEL goes on past errors.
package chain
