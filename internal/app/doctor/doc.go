// Package doctor finds out why an address does not answer. It changes nothing.
//
// Examine takes one survey of the host, and runs the list in checks.go over it. Each check is in
// a file that is named for what it checks, and reports its findings to the survey.
//
// To add a check, write a function that takes the survey, put it in that list, give its findings
// a code in package survey, and explain the code in docs/operations.md. A check that concerns
// only one feature goes into that feature's doctor.go instead: see survey.Checker.
package doctor
