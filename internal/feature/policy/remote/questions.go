package remote

import (
	"crypto/sha256"
	"fmt"

	"nomad-bridge-cni/internal/core/toolcommand"
	"nomad-bridge-cni/internal/feature/policy/inspect"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad/inquiry"
)

// The questions about policies.
var (
	JobsQuestion        = inquiry.Question[Jobs]{Topic: "policy-jobs"}
	HostQuestion        = inquiry.Question[inspect.HostFacts]{Topic: "policy-host"}
	EnforcementQuestion = inquiry.Question[Enforcement]{Topic: "policy-enforcement", Follow: true}
	// ServicesQuestion asks for the instances that a node runs, or that no other is known to.
	ServicesQuestion = inquiry.Question[[]model.Service]{Topic: "policy-services"}
	// TextsQuestion asks for the text of each policy in force.
	TextsQuestion = inquiry.Question[[]string]{Topic: "policy-texts"}
)

// Jobs is what runs on a node, and under which policies.
type Jobs struct {
	Policies []toolcommand.Input `json:"policies"`
	Networks []NetworkJobs       `json:"networks"`
}

// NetworkJobs has the identities of a network's containers, each once.
type NetworkJobs struct {
	Name     string         `json:"name"`
	Families []model.Family `json:"families"`
	Jobs     []model.Job    `json:"jobs"`
	// WithoutResolver means that the containers do not ask the agent for names.
	WithoutResolver bool `json:"withoutResolver,omitempty"`
}

// Enforcement says which policies a node enforces.
type Enforcement struct {
	Policies []toolcommand.Input `json:"policies"`
	// Networks are all of the node's, under a policy or not.
	Networks []string `json:"networks"`
	// Settled means that the kernel has them, and that the connections which they forbid have been ended.
	Settled bool `json:"settled"`
}

// RevisionOf returns the start of a text's SHA-256, or "" for no text.
func RevisionOf(text string) string {
	if text == "" {
		return ""
	}
	return fmt.Sprintf("%.6x", sha256.Sum256([]byte(text)))
}
