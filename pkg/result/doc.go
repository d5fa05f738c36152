// Package result combines the results of CNI plugins and shapes the outcome so
// that a runtime advertises the intended address. No function changes its
// arguments.
package result
