package model

import "strings"

// Job says which Nomad workload an attachment is. Older Nomad releases send none of it.
type Job struct {
	Namespace string `json:"namespace,omitempty"`
	ID        string `json:"id,omitempty"`
	Group     string `json:"group,omitempty"`
	Alloc     string `json:"alloc,omitempty"`
}

// Identified reports whether the runtime has said which job this is.
func (j Job) Identified() bool { return j.Namespace != "" && j.ID != "" }

// Identity returns the task group without its allocation. It is zero unless the job is Identified.
func (j Job) Identity() Job {
	if !j.Identified() {
		return Job{}
	}
	j.Alloc = ""
	return j
}

// Parent returns the job that launched a periodic or dispatched one. Any other job is returned as it
// is, with false.
func (j Job) Parent() (parent Job, ok bool) {
	suffix := max(strings.LastIndex(j.ID, "/periodic-"), strings.LastIndex(j.ID, "/dispatch-"))
	if suffix <= 0 {
		return j, false
	}
	j.ID = j.ID[:suffix]
	return j, true
}

// Root returns the job as its author submitted it, whichever launch or allocation this is.
func (j Job) Root() Job {
	if parent, ok := j.Parent(); ok {
		return parent.Root()
	}
	j.Alloc = ""
	return j
}
