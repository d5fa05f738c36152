package cli

import (
	"errors"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/model"
)

// wording holds the words for what a command does, as in "remove", "Removed" and "leftover".
type wording struct{ verb, done, noun string }

// printWork says what was done, or would be, and passes on err.
func (a *app) printWork(table *command.Table, words wording, dryRun bool, err error) error {
	things := command.Count(table.Len(), words.noun)
	summary := words.done + " " + things + "."
	switch {
	case table.Len() == 0 && err != nil:
		return err
	case table.Len() == 0:
		return a.Println("Nothing to " + words.verb + ".")
	case dryRun:
		summary = "Would " + words.verb + " " + things + "."
	case err != nil:
		summary = "Found " + things + ", and could not " + words.verb + " everything."
	}
	return errors.Join(a.PrintTable(table), a.Println(summary), err)
}

func driftTable(kindHeading string, drift []model.Drift) *command.Table {
	table := command.NewTable(kindHeading, "WHAT")
	for _, d := range drift {
		table.Add(string(d.Kind), d.What)
	}
	return table
}
