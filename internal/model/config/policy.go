package config

import (
	"path/filepath"
	"strings"
)

func readPolicyFile(r reader) string {
	if !r.Has("policyFile") {
		return ""
	}
	file := read(r, "policyFile", "")
	if !filepath.IsAbs(file) {
		r.failf("policyFile", "%q is not an absolute path", file).fixf(`write it like "/etc/nomad-bridge-cni/policy.json"`)
	}
	return filepath.Clean(file)
}

// RepeatedIdentity returns a key of a job's identity that is there more than once, or "".
// Nomad fills in a job's own arguments after it has checked them for semicolons, and sends
// all in no order, so either value may be the job's own choice.
func (a Args) RepeatedIdentity() string {
	for _, key := range [...]string{"NOMAD_NAMESPACE", "NOMAD_JOB_ID", "NOMAD_GROUP_NAME"} {
		if strings.Count(";"+string(a), ";"+key+"=") > 1 {
			return key
		}
	}
	return ""
}
