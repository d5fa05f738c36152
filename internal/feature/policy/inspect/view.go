package inspect

import (
	"slices"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/traffic"
	"nomad-bridge-cni/internal/model"
)

// View is one realm's running containers, under its policy or under a draft. The commands that
// answer questions about a policy work on one.
type View struct {
	*spec.Evaluator
	// InForce is the realm's own policy, even if the view is under a draft.
	InForce *spec.Policy
	// Seen has the realm's flows. It is set only for Change.
	Seen traffic.Record
	// Firewall is what the networks' own settings ask for. It and the next two are set only for ViewFlags.Ends.
	Firewall model.Rules
	// Outsiders are the allocations that are known to run outside the realm.
	Outsiders []Outsider
	// Unchecked says why Outsiders may lack some. It is empty if the list is whole.
	Unchecked string
	// Services are set only if NamesService holds for one of ViewFlags.Ends.
	Services []model.Service
}

// Outsider is an allocation whose packets get round a realm.
type Outsider struct {
	Job model.Job `json:"job"`
	// How says in words which allocation it is, and which way it takes.
	How string `json:"how"`
}

// ViewFlags choose a view.
type ViewFlags struct {
	// Network chooses its realm. It may be empty if there is only one realm.
	Network string
	// Draft names a file to put in the place of the realm's policy, or is empty.
	Draft string
	// Ends are the client and the server that are to be explained, as the operator has named them.
	Ends []string
}

// AddViewFlags adds --network and --file to a command.
func AddViewFlags(cmd *cobra.Command) *ViewFlags {
	var flags ViewFlags
	cmd.Flags().StringVar(&flags.Network, "network", "", "choose the policy of network `NAME`, if there are several")
	cmd.Flags().StringVarP(&flags.Draft, "file", "f", "", "try the policy in `FILE`, in place of the one in force")
	return &flags
}

// NamedJobs returns those of the ends that name jobs, and whether any end names a job or an allocation.
func (f ViewFlags) NamedJobs() (jobs []string, anyWorkload bool) {
	jobs = slices.DeleteFunc(slices.Clone(f.Ends), func(name string) bool { return !namesJob(name) })
	return jobs, slices.ContainsFunc(f.Ends, namesWorkload)
}
