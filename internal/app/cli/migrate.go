package cli

import (
	"context"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/nomad/conflist"
)

func (a *app) migrateCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "migrate FILE",
		Short: "Print a stock conflist wrapped for this plugin",
		Long: `Print FILE, a conflist or one plugin's .conf, with its plugins moved under this
plugin's "delegates". The network keeps its name and leases, so running containers
are not disturbed. FILE is not changed; - reads standard input.`,
		Example: `  cd /opt/cni/config
  nomad-bridge-cni migrate apps.conflist >apps.tmp && mv apps.tmp apps.conflist`,
		Args: cobra.ExactArgs(1),
		ValidArgsFunction: func(*cobra.Command, []string, string) ([]string, cobra.ShellCompDirective) {
			return []string{"conflist", "conf", "json"}, cobra.ShellCompDirectiveFilterFileExt
		},
		RunE: a.Run(func(_ context.Context, args []string) error {
			migration, err := a.migrate(args[0])
			if err != nil {
				return command.Usage(err)
			}
			if a.JSON {
				return command.PrintJSON(a.Program, migration)
			}
			for _, note := range migration.Notes {
				a.Notef("%s", note)
			}
			return a.Println(string(migration.Conflist))
		}),
	}
}

func (a *app) migrate(path string) (*conflist.Migration, error) {
	var file *conflist.File
	var err error
	if path == "-" {
		file, err = conflist.Read(a.Features.Schema(), "stdin", a.Stdin)
	} else {
		file, err = conflist.Open(a.Features.Schema(), path)
	}
	if err != nil {
		return nil, err
	}
	return file.Migrate()
}
