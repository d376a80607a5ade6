"""From a call's specialization to PTX, behind the disk cache."""
