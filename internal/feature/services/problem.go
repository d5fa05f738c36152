package services

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model/config"
)

// The codes of doctor's findings.
const (
	// NomadProblem means that the agent cannot follow Nomad's services, or only some of them.
	NomadProblem survey.Code = "services-nomad"
	// NotInForce means that the agent cannot store the services, or the kernel will not take them.
	NotInForce survey.Code = "services-not-in-force"

	agentStopped    survey.Code = "agent-stopped"
	settingsDiffer  survey.Code = "services-differ"
	overLimit       survey.Code = "services-limit"
	noShutdownDelay survey.Code = "no-shutdown-delay"
)

// Problem is something that the agent cannot overcome by itself. doctor reports it.
type Problem struct {
	Code  survey.Code `json:"code"`
	Cause string      `json:"cause"`
	Fix   string      `json:"fix"`
	// Warning means that it is no reason for /healthz to fail.
	Warning bool `json:"warning,omitempty"`
}

// problemsPath is up to date only while the agent runs. The file does not exist while there is no problem.
const problemsPath = "/run/nomad-bridge-agent/services.problems"

// WriteProblems replaces those that doctor reports.
func WriteProblems(problems []Problem) error {
	if len(problems) == 0 {
		return os.RemoveAll(problemsPath)
	}
	if err := os.MkdirAll(filepath.Dir(problemsPath), 0o700); err != nil {
		return err
	}
	return files.Replace(problemsPath, config.Marshal(problems), 0o600)
}

func readProblems() (problems []Problem, err error) {
	data, err := os.ReadFile(problemsPath)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	err = json.Unmarshal(data, &problems)
	return problems, err
}
