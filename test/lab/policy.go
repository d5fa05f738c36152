package lab

import (
	"os"
	"path/filepath"
	"strings"
)

// PolicyFile is where tests keep a policy, and PolicyKey the member of our entry that names it.
const (
	PolicyFile = "/run/lab/policy.json"
	PolicyKey  = `"policyFile": "` + PolicyFile + `"`
)

// WritePolicy replaces PolicyFile at once, so that no call reads half of it.
func (h *Host) WritePolicy(text string) {
	h.T.Helper()
	h.Write(PolicyFile+".new", text, 0o644)
	h.Must(os.Rename(PolicyFile+".new", PolicyFile))
}

// ShippedPolicy returns an example from policy/.
func (h *Host) ShippedPolicy(name string) string {
	h.T.Helper()
	data, err := os.ReadFile(filepath.Join(Root(), "policy", name+".json"))
	h.Must(err)
	return string(data)
}

// JobArgs returns what Nomad 1.9.4 and later send for a task group.
func JobArgs(namespace, job, group string) [][2]string {
	return [][2]string{{"IgnoreUnknown", "true"}, {"NOMAD_NAMESPACE", namespace}, {"NOMAD_JOB_ID", job}, {"NOMAD_GROUP_NAME", group}}
}

// As gives the container the identity NAMESPACE/JOB, and returns it.
func (c *Container) As(job string) *Container {
	namespace, id, _ := strings.Cut(job, "/")
	c.Args = JobArgs(namespace, id, "main")
	return c
}
