package model

import "strings"

// Job says which Nomad workload an attachment is. Older Nomad releases send none of it, and later
// ones leave out an ID or a group that has a semicolon.
type Job struct {
	Namespace string `json:"namespace,omitempty"`
	ID        string `json:"id,omitempty"`
	Group     string `json:"group,omitempty"`
	Alloc     string `json:"alloc,omitempty"`
	// Standalone means that the ID only looks like that of another job's launch. Only Nomad's API can tell.
	Standalone bool `json:"standalone,omitempty"`
}

// Identified reports whether the runtime has said whose job this is. The namespace is enough, since it
// is the one part that a job's author cannot choose.
func (j Job) Identified() bool { return j.Namespace != "" }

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
	end := max(periodicSuffix(j.ID), dispatchSuffix(j.ID))
	if end <= 0 || j.Standalone {
		return j, false
	}
	j.ID = j.ID[:end]
	return j, true
}

const decimalDigits = "0123456789"

// periodicSuffix returns where an ID's ending "/periodic-TIME" starts, or -1.
func periodicSuffix(id string) int {
	const mark = "/periodic-"
	at := strings.LastIndex(id, mark)
	if at < 0 || !consistsOf(id[at+len(mark):], decimalDigits) {
		return -1
	}
	return at
}

// dispatchSuffix returns where an ID's ending "/dispatch-TIME-HEX" starts, or -1. Whoever dispatches
// a job may put any text before TIME, even another "/dispatch-", so the first of those counts.
func dispatchSuffix(id string) int {
	at := strings.Index(id, "/dispatch-")
	if at < 0 {
		return -1
	}
	parts := strings.Split(id[at:], "-")
	last := len(parts) - 1
	if !consistsOf(parts[last-1], decimalDigits) || !consistsOf(parts[last], decimalDigits+"abcdef") {
		return -1
	}
	return at
}

func consistsOf(text, characters string) bool {
	return text != "" && strings.Trim(text, characters) == ""
}

// Root returns the job as its author submitted it, whichever launch or allocation this is.
func (j Job) Root() Job {
	if parent, ok := j.Parent(); ok {
		return parent.Root()
	}
	j.Alloc = ""
	return j
}
