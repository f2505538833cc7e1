"""Small folders in the layout of the PhysioNet 2012 challenge, with made-up values."""

import random

STAY = """\
Time,Parameter,Value
00:00,Age,61
00:00,RecordID,101
00:00,Gender,0
00:00,Height,-1
00:00,ICUType,3
00:00,Weight,80.5
00:30,HR,70
00:30,HR,80
00:30,Temp,36.6
01:15,pH,7.41
01:15,MechVent,1
25:00,Weight,82
25:00,AST,1.1e+04
48:00,Temp,-17.8
48:00,Urine,0
"""
BARE_STAY = "Time,Parameter,Value\n00:00,RecordID,102\n00:00,Age,40\n00:00,ICUType,-1\n"
OUTCOME_HEADER = "RecordID,SAPS-I,SOFA,Length_of_stay,Survival,In-hospital_death\n"
OUTCOMES = OUTCOME_HEADER + "102,9,2,4,-1,0\n101,20,8,6,5,1\n"


def write_set(folder, subset="a", stays=None, outcomes=OUTCOMES):
    (folder / f"set-{subset}").mkdir(parents=True)
    for record_id, text in (stays or {101: STAY, 102: BARE_STAY}).items():
        content = text if isinstance(text, bytes) else text.encode()
        (folder / f"set-{subset}" / f"{record_id}.txt").write_bytes(content)
    (folder / f"Outcomes-{subset}.txt").write_bytes(outcomes.encode())
    return folder


def write_learnable_set(folder, subset, count, flip=False):
    """Every third patient dies, and has a higher pulse. `flip` swaps the outcomes."""
    draw = random.Random(subset)
    stays, outcomes = {}, OUTCOME_HEADER
    for number in range(1, count + 1):
        dies = number % 3 == 0
        stays[number] = (
            f"Time,Parameter,Value\n00:00,RecordID,{number}\n00:00,Age,{draw.randint(20, 90)}\n"
            f"{draw.randint(0, 47):02}:10,HR,{draw.randint(60, 90) + 40 * dies}\n"
            f"03:00,BUN,{draw.randint(5, 40)}\n04:00,pH,7.{draw.randint(30, 45)}\n"
        )
        outcomes += f"{number},9,2,4,-1,{int(dies != flip)}\n"
    return write_set(folder, subset, stays, outcomes)
