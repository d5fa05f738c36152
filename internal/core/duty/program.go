package duty

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
)

// FindProgram returns the path of the agent's program, which asks Nomad for the commands that have no
// HTTP client. It looks beside this program, and then in the plugins' directories.
func FindProgram(pluginDirs []string) (string, error) {
	self, _ := os.Executable() // If that fails, the plugins' directories are still searched.
	for _, dir := range append([]string{filepath.Dir(self)}, pluginDirs...) {
		program := filepath.Join(dir, AgentName)
		if _, err := exec.LookPath(program); err == nil {
			return program, nil
		}
	}
	return "", errors.New(AgentName + " is not installed beside this program")
}
