package model

// Placement is what Nomad's API says of an allocation: whose it is, and which networks it has asked for.
type Placement struct {
	Job Job `json:"job"`
	// GroupMode is the mode of the group's network block. It is empty if there is no such block.
	GroupMode string `json:"groupMode"`
	// TaskModes has the driver's network_mode of each task, by the task's name. It is empty for a task
	// that uses its group's network.
	TaskModes map[string]string `json:"taskModes"`
	// Stopped means that every task has ended.
	Stopped bool `json:"-"`
}
