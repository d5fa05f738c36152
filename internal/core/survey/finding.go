package survey

// Severity says whether something is broken now. The worse one sorts first.
type Severity string

// The severities.
const (
	// Error means that traffic or an ADD fails.
	Error Severity = "error"
	// Warning means that something may fail later, or fails by someone's choice.
	Warning Severity = "warning"
)

// Finding is one thing that is wrong.
type Finding struct {
	Severity Severity `json:"severity"`
	Code     Code     `json:"code"`
	// Network is empty if the whole host is concerned.
	Network string `json:"network,omitempty"`
	File    string `json:"file,omitempty"`
	Line    int    `json:"line,omitempty"`
	Column  int    `json:"column,omitempty"`
	Cause   string `json:"cause"`
	// Details lists the instances, if there can be many.
	Details []string `json:"details,omitempty"`
	// Fix is a shell command where one will do, and otherwise says what to edit.
	Fix string `json:"fix"`
}

// ErrorIf returns Error if something is broken, and otherwise Warning.
func ErrorIf(broken bool) Severity {
	if broken {
		return Error
	}
	return Warning
}
