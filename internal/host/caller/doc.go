// Package caller finds out which runtime has started this process. The CNI protocol does not say, so it
// looks at the process's ancestors.
package caller
